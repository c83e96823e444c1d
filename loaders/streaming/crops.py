"""Which box of a stored image becomes a sample. All streaming loaders cut the same boxes."""

import math

import numpy as np

from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.stacking import centre_box

_TRIES, _WIDEST = 10, 4 / 3
DRAWS = 2 * _TRIES + 2
"""The uniform numbers that one random box takes."""


def random_boxes(sizes: np.ndarray, draws: np.ndarray, least_area: float) -> np.ndarray:
    """Top, left, height and width for each (height, width), distributed as in RandomResizedCrop."""
    areas = sizes.prod(1, keepdims=True) * (least_area + (1 - least_area) * draws[:, :_TRIES])
    stretch = np.exp(math.log(_WIDEST) * (draws[:, _TRIES:-2] - 0.5))
    tried = np.rint(np.sqrt(areas)[..., None] * np.stack([1 / stretch, stretch], axis=2)).astype(np.int64)
    fits = ((tried > 0) & (tried <= sizes[:, None])).all(2)
    found = fits.any(1, keepdims=True)
    largest = np.minimum(sizes, np.rint(sizes[:, ::-1] * _WIDEST).astype(np.int64))
    sides = np.where(found, tried[np.arange(len(sizes)), fits.argmax(1)], largest)
    corners = np.where(found, (draws[:, -2:] * (sizes - sides + 1)).astype(np.int64), (sizes - sides) // 2)
    return np.concatenate([corners, sides], axis=1)


def boxes_of(data: LazySet, indices: np.ndarray, draws: np.ndarray | None, least_area: float) -> np.ndarray:
    """Random boxes, or with no `draws` the boxes that the set itself shows. Its sizes must be known."""
    assert data.store.sizes is not None
    sizes = data.store.sizes[data.rows[indices]]
    if draws is not None:
        return random_boxes(sizes, draws, least_area)
    if not data.image_size:
        return np.concatenate([np.zeros_like(sizes), sizes], axis=1)
    squares = [centre_box(height, width, data.crop_share) for height, width in sizes.tolist()]
    return np.array(squares, np.int64).reshape(-1, 3)[:, [0, 1, 2, 2]]
