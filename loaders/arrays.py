"""Bring arrays as people save them to one layout and one scale, or say why that cannot be done."""

import sys
from typing import Any

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.guards import check_fits_in_memory

# How far float32 arithmetic, such as x * (1 / 255) or a resize, may stray from the value that it means.
ROUNDING = 1e-6
MOST_COLOUR_CHANNELS = 4
MAX_CLASSES = 1 << 20
# What a sample costs beside its pixels: its label, and its places in an order and a hold-out.
_BYTES_A_SAMPLE = 64


def check_count(samples: int) -> None:
    check_fits_in_memory(samples * _BYTES_A_SAMPLE)


def is_tensor(values: Any) -> bool:
    """Without importing PyTorch, which takes longer than packing CIFAR does."""
    return isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(values: Any) -> np.ndarray:
    if is_tensor(values):
        import torch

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


def as_levels(images: np.ndarray) -> np.ndarray | None:
    """The images as uint8, or None if they do not lie on the 8-bit grid."""
    if images.dtype == np.uint8:
        return images
    floats = as_floats(images)
    levels = np.rint(floats * 255)
    grid = (levels / 255).astype(np.float16 if images.dtype == np.float16 else np.float32)
    return levels.astype(np.uint8) if np.abs(grid - floats).max() <= ROUNDING else None


def rounded_to_levels(images: np.ndarray) -> np.ndarray:
    """The nearest uint8 images."""
    return images if images.dtype == np.uint8 else np.rint(as_floats(images) * 255).astype(np.uint8)


def as_floats(images: np.ndarray) -> np.ndarray:
    """The images as float32 in [0, 1]. Their type alone decides which value is white."""
    if images.dtype.kind not in "biuf":
        raise InputError(f"the images have type {images.dtype}, not integers or floats")
    white = 1 if images.dtype.kind in "bf" else 65535 if is_16_bit(images) else 255
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise InputError("the images hold NaN or infinite values")
    if low < -ROUNDING or high > white + ROUNDING:
        if white != 1:
            fix = "Scale them to floats in [0, 1]."
        elif low < -ROUNDING:
            fix = "Remove any Normalize transform: normalisation lives in the model."
        else:
            fix = "Divide them by their white level, such as 255, and leave normalisation to the model."
        raise InputError(
            f"it has {images.dtype} pixels from {low:.7g} to {high:.7g}, outside [0, {white}]. {fix}"
        )
    return (images.astype(np.float32) / white).clip(0, 1)


def is_16_bit(images: np.ndarray) -> bool:
    return images.dtype.kind == "u" and images.dtype.itemsize == 2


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
    check_count(len(labels))
    with np.errstate(invalid="ignore"):
        numbers = labels.astype(np.int64, order="C")
        inexact = numbers != labels
    if inexact.any():
        raise InputError(f"label {labels[inexact][0]} is not a class number")
    if (numbers < 0).any():
        raise InputError(f"label {numbers.min()} is negative, but classes are numbered from 0")
    if (numbers >= MAX_CLASSES).any():
        raise InputError(f"label {numbers.max()} is not a class number: the limit is {MAX_CLASSES:,} classes")
    return numbers
