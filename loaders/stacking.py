"""Collect images, a block at a time, into one array of one size."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch.nn import functional

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_pixels, is_16_bit
from fastcore_at.loaders.guards import check_fits_in_memory

# Small enough that a block's temporary copies stay in the cache.
_BLOCK_BYTES = 1 << 21


def block_slices(count: int, bytes_each: int) -> Iterator[slice]:
    step = max(1, _BLOCK_BYTES // max(1, bytes_each))
    return (slice(start, start + step) for start in range(0, count, step))


def stack_array(images: np.ndarray, image_size: int | None) -> np.ndarray:
    """`stack_blocks` for a set that is one N x H x W x C array already."""
    if images.size == 0 or (images.dtype == np.uint8 and image_size is None):
        return as_pixels(images)
    blocks = (images[part] for part in block_slices(len(images), images[0].nbytes))
    return stack_blocks(blocks, len(images), image_size)


def stack_blocks(blocks: Iterable[np.ndarray], count: int, image_size: int | None) -> np.ndarray:
    """Scale, resize and join n x H x W x C blocks of any numeric type that hold `count` images in all."""
    if count == 0:
        raise InputError("it is empty: there are no images")
    stacked = np.empty(0, np.uint8)
    filled = 0
    peaks_of_16_bit = []
    for block in blocks:
        pixels = as_pixels(block)
        if is_16_bit(block):
            peaks_of_16_bit.append(block.max())
        shape = pixels.shape[1:] if image_size is None else (image_size, image_size, pixels.shape[3])
        if filled == 0:
            stacked = _allocate((count, *shape), pixels.dtype)
        _check_same_shape(shape, stacked.shape[1:], filled)
        if pixels.dtype == np.float32 and stacked.dtype == np.uint8:
            earlier, stacked = stacked[:filled], _allocate(stacked.shape, pixels.dtype)
            np.divide(earlier, np.float32(255), out=stacked[:filled])
        elif pixels.dtype != stacked.dtype:
            pixels = pixels / np.float32(255)
        stacked[filled : filled + len(pixels)] = pixels if image_size is None else _fit(pixels, image_size)
        filled += len(pixels)
    if peaks_of_16_bit and max(peaks_of_16_bit) <= 255:
        raise InputError(
            "its uint16 pixels are ambiguous: none is above 255, so as 16-bit images they are all black. "
            "Save 8-bit values as uint8."
        )
    return stacked


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    count, height, width, channels = shape
    check_fits_in_memory(count * height * width * channels * dtype.itemsize)
    return np.empty(shape, dtype)


def _check_same_shape(shape: tuple[int, ...], first: tuple[int, ...], index: int) -> None:
    if shape[2] != first[2]:
        raise InputError(
            f"image 0 has {first[2]} channels but image {index} has {shape[2]}. "
            "Convert them all to one mode, such as RGB."
        )
    if shape != first:
        raise InputError(
            f"the images differ in size: image 0 is {first[0]}x{first[1]} and image {index} is "
            f"{shape[0]}x{shape[1]}. Choose one size with --set image_size=N."
        )


def _fit(pixels: np.ndarray, size: int) -> np.ndarray:
    """The central square at `size` pixels a side. Cropping first keeps a long, thin image cheap."""
    _, height, width, _ = pixels.shape
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    square = pixels[:, top : top + side, left : left + side]
    if side == size:
        return square
    planes = torch.from_numpy(square.astype(np.float32, order="C")).permute(0, 3, 1, 2)
    resized = functional.interpolate(planes, (size, size), mode="bilinear", antialias=True)
    resized = resized.round() if pixels.dtype == np.uint8 else resized.clamp(0, 1)
    return resized.permute(0, 2, 3, 1).numpy()
