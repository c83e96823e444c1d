"""Sources that are arrays already: an (x, y) pair or an ImageSet."""

from dataclasses import replace
from typing import Any

import torch

from fastcore_at.loaders.arrays import as_array, channels_last
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.stacking import stack_array


def read_image_set(data: ImageSet, image_size: int | None) -> ImageSet:
    return replace(data, images=stack_array(data.images, image_size))


def read_pair(images: Any, labels: Any, image_size: int | None) -> ImageSet:
    pixels = channels_last(as_array(images), from_torch=isinstance(images, torch.Tensor))
    return ImageSet(stack_array(pixels, image_size), labels)
