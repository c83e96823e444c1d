"""Sources that are Python objects: a torch Dataset, an (x, y) pair or an ImageSet."""

from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_array, channels_last
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.stacking import stack_array, stack_blocks

# Enough that a transform which changes one sample in twenty is missed about twice in a million reads.
_RANDOMNESS_PROBES = 128
_GREY_MODES = ("1", "L", "I", "F")


def read_image_set(data: ImageSet, image_size: int | None) -> ImageSet:
    return replace(data, images=stack_array(data.images, image_size))


def read_pair(images: Any, labels: Any, image_size: int | None) -> ImageSet:
    pixels = channels_last(as_array(images), from_torch=isinstance(images, torch.Tensor))
    return ImageSet(stack_array(pixels, image_size), labels)


def read_dataset(dataset: Dataset, image_size: int | None) -> ImageSet:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise InputError("a Dataset must have a length and be indexable, so that it can be read into memory")
    count = len(dataset)
    if count:
        _refuse_random_transforms(dataset, count)
    labels = [np.empty(0)] * count

    def blocks() -> Iterator[np.ndarray]:
        for index in range(count):
            block, labels[index] = _read_sample(dataset, index)
            yield block

    images = stack_blocks(blocks, count, image_size)
    return ImageSet(images, as_array(labels))


def _refuse_random_transforms(dataset: Dataset, count: int) -> None:
    for index in np.linspace(0, count - 1, _RANDOMNESS_PROBES).astype(int).tolist():
        first, second = ([part.tobytes() for part in _read_sample(dataset, index)] for _ in range(2))
        if first != second:
            raise InputError(
                f"sample {index} changes from one read to the next. A Dataset is read once, which would "
                "freeze its random transforms. Remove them: the engine augments on the device."
            )


def _read_sample(dataset: Dataset, index: int) -> tuple[np.ndarray, np.ndarray]:
    """A 1 x H x W x C block, and its label."""
    sample = dataset[index]
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise InputError(f"sample {index} is not an (image, label) pair")
    image, label = sample
    if isinstance(image, Image.Image):
        block = np.atleast_3d(_pillow_pixels(image))[None]
    else:
        block = channels_last(as_array(image)[None], from_torch=isinstance(image, torch.Tensor))
    return block, as_array(label).flatten()


def _pillow_pixels(image: Image.Image) -> np.ndarray:
    # Converting a 16-bit or float image would clip it.
    if image.mode.partition(";")[0] not in _GREY_MODES:
        image = image.convert("L" if image.mode == "LA" else "RGB")
    return np.asarray(image)
