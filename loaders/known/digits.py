"""scikit-learn's handwritten digits: a demo set that needs no network."""

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.labels import rank_in_class
from fastcore_at.loaders.stacking import stack_array

_WHITE = 16


def read_digits(split: str, image_size: int | None) -> ImageSet:
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise InputError("this set comes with scikit-learn: pip install 'fastcore-at[demo]'") from error

    digits = load_digits()
    images = np.rint(digits.images[..., None] * (255 / _WHITE)).astype(np.uint8)
    # Every fifth sample of each class, so that the split depends on no random generator's version.
    is_test = rank_in_class(digits.target)[0] % 5 == 4
    chosen = is_test if split == "test" else ~is_test
    return ImageSet(
        stack_array(images[chosen], image_size), digits.target[chosen], tuple("0123456789"), "digits"
    )
