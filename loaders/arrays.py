"""Bring arrays as people save them to one layout and one scale, or say why that cannot be done."""

from typing import Any

import numpy as np
import torch

from fastcore_at.errors import InputError

# How far float32 arithmetic, such as x * (1 / 255) or a resize, may stray from the value that it means.
ROUNDING = 1e-6
MOST_COLOUR_CHANNELS = 4
_VALUES_PER_CHUNK = 1 << 20


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError("its items differ in shape, so they do not make one array") from error


def channels_last(images: np.ndarray, *, from_torch: bool = False) -> np.ndarray:
    """An N x H x W x C view of NHWC, NCHW or NHW images. Where the shape is unclear, tensors are NCHW."""
    if images.ndim == 3:
        return images[..., None]
    if images.ndim != 4:
        raise InputError(
            f"the images have shape {images.shape}, not N x H x W x C, N x C x H x W or N x H x W"
        )
    first, middle, last = images.shape[1:]
    # Two signs mark the channel axis: it alone is short, and the other two make a square.
    looks_first = first <= MOST_COLOUR_CHANNELS < last or first != middle == last
    looks_last = last <= MOST_COLOUR_CHANNELS < first or first == middle != last
    if looks_first == looks_last and not from_torch:
        raise InputError(
            f"an image of shape {images.shape[1:]} is ambiguous: its channels could come first or last. "
            "In Python, pass an ImageSet, whose images are always N x H x W x C."
        )
    return images if looks_last and not looks_first else images.transpose(0, 2, 3, 1)


def as_pixels(images: np.ndarray) -> np.ndarray:
    """The same values as uint8 if they lie on the 8-bit grid, else as float32 in [0, 1]."""
    if images.size == 0:
        raise InputError(f"it is empty: the images have shape {images.shape}")
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind == "b":
        return images.astype(np.uint8) * np.uint8(255)
    if is_16_bit(images):
        return _from_floats(images / np.float32(65535))
    if images.dtype.kind in "iu":
        return _from_integers(images)
    if images.dtype.kind == "f":
        return _from_floats(images)
    raise InputError(f"the images have type {images.dtype}, not integers or floats")


def is_16_bit(images: np.ndarray) -> bool:
    return images.dtype.kind == "u" and images.dtype.itemsize == 2


def _from_integers(images: np.ndarray) -> np.ndarray:
    low, high = images.min(), images.max()
    if low < 0 or high > 255:
        raise InputError(
            f"its {images.dtype} pixels run from {low} to {high}, outside 0..255. "
            "Scale them to floats in [0, 1]."
        )
    return images.astype(np.uint8)


def _from_floats(images: np.ndarray) -> np.ndarray:
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise InputError("the images hold NaN or infinite values")
    if low < -ROUNDING or high > 1 + ROUNDING:
        fix = "Remove any Normalize transform: normalisation lives in the model."
        if low >= 0 and high > 16:
            fix = "Divide them by their white level, such as 255."
        raise InputError(f"its pixels run from {low:.7g} to {high:.7g}, outside [0, 1]. {fix}")
    levels = _grid_levels(images)
    return images.astype(np.float32).clip(0, 1) if levels is None else levels


def _grid_levels(images: np.ndarray) -> np.ndarray | None:
    """The uint8 levels k, if every value is k / 255."""
    levels = np.empty(images.shape, np.uint8)
    step = max(1, _VALUES_PER_CHUNK // images[0].size)
    for start in range(0, len(images), step):
        chunk = images[start : start + step]
        nearest = np.rint(chunk.astype(np.float32) * 255)
        if np.abs((nearest / 255).astype(chunk.dtype) - chunk).max() > ROUNDING:
            return None
        levels[start : start + step] = nearest
    return levels


def as_labels(values: Any) -> np.ndarray:
    """Class numbers as an int64 vector."""
    labels = as_array(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(
            f"the labels have shape {labels.shape}, not one class number for each image. "
            "For one-hot labels, use argmax."
        )
    if labels.dtype.kind not in "biuf":
        raise InputError(f"the labels have type {labels.dtype}, but must be class numbers")
    with np.errstate(invalid="ignore"):
        numbers = labels.astype(np.int64, order="C")
        inexact = numbers != labels
    if inexact.any():
        raise InputError(f"label {labels[inexact][0]} is not a class number")
    if (numbers < 0).any():
        raise InputError(f"label {numbers.min()} is negative, but classes are numbered from 0")
    return numbers
