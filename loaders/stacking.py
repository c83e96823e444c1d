"""Collect images, a block at a time, into one array of one size."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_floats, as_levels, check_count, is_16_bit
from fastcore_at.loaders.guards import check_fits_in_memory

# Small enough that a block's temporary copies stay in the cache.
_VALUES_PER_BLOCK = 1 << 18


def block_slices(count: int, values_each: int) -> Iterator[slice]:
    step = max(1, _VALUES_PER_BLOCK // max(1, values_each))
    return (slice(start, start + step) for start in range(0, count, step))


def stack_array(images: np.ndarray, image_size: int | None) -> np.ndarray:
    """`stack_blocks` for a set that is one N x H x W x C array already."""
    if images.size and images.dtype == np.uint8 and image_size is None:
        return images
    count, values = len(images), math.prod(images.shape[1:])
    return stack_blocks(lambda: (images[part] for part in block_slices(count, values)), count, image_size)


def stack_blocks(
    blocks: Callable[[], Iterable[np.ndarray]], count: int, image_size: int | None
) -> np.ndarray:
    """Scale, resize and join n x H x W x C blocks of any numeric type that hold `count` images in all.

    The first value off the 8-bit grid starts `blocks` again, in float32, so that the result does not depend
    on where the blocks were cut.
    """
    check_not_empty(count)
    check_count(count)
    stacked = _stack(blocks(), count, image_size, as_levels)
    if stacked is None:
        stacked = _stack(blocks(), count, image_size, as_floats)
    assert stacked is not None
    return stacked


def _stack(
    blocks: Iterable[np.ndarray],
    count: int,
    image_size: int | None,
    convert: Callable[[np.ndarray], np.ndarray | None],
) -> np.ndarray | None:
    filled = 0
    peaks_of_16_bit = []
    for block in blocks:
        if block.size == 0:
            raise InputError(f"image {filled} is empty: it has shape {block.shape[1:]}")
        pixels = convert(block)
        if pixels is None:
            return None
        if is_16_bit(block):
            peaks_of_16_bit.append(block.max())
        shape = pixels.shape[1:] if image_size is None else (image_size, image_size, pixels.shape[3])
        if filled == 0:
            check_fits_in_memory(count * math.prod(shape) * pixels.itemsize)
            stacked = np.empty((count, *shape), pixels.dtype)
        check_same_shape(shape, stacked.shape[1:], filled)
        stacked[filled : filled + len(pixels)] = pixels if image_size is None else fit(pixels, image_size)
        filled += len(pixels)
    if filled != count:
        raise InputError(f"it is damaged: it has {filled} of its {count} images")
    if peaks_of_16_bit and max(peaks_of_16_bit) <= 255:
        raise InputError(
            "its uint16 pixels are ambiguous: none is above 255, so as 16-bit images they are all black. "
            "Save 8-bit values as uint8."
        )
    return stacked


def check_not_empty(count: int) -> None:
    if count == 0:
        raise InputError("it is empty: there are no images")


def check_same_shape(shape: tuple[int, ...], first: tuple[int, ...], index: int) -> None:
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


def centre_box(height: int, width: int, share: float = 1.0) -> tuple[int, int, int]:
    """The top, left and side of the central square, whose side is `share` of the short side."""
    side = max(1, round(min(height, width) * share))
    return (height - side) // 2, (width - side) // 2, side


def fit(pixels: np.ndarray, size: int, share: float = 1.0) -> np.ndarray:
    """The central squares of a block, at `size` pixels. Cropping first keeps a long, thin image cheap."""
    top, left, side = centre_box(pixels.shape[1], pixels.shape[2], share)
    square = pixels[:, top : top + side, left : left + side]
    if side == size:
        return square
    # In floats, so that a set's pixels, and with them its fingerprint, are rounded only once.
    if pixels.dtype == np.uint8:
        return np.rint(_interpolate(square, size, size, np.float32)).astype(np.uint8)
    return resize(square, size, size)


def resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """A block at another size, in its own type. uint8 takes a vectorised path, which starts no threads."""
    resized = _interpolate(pixels, height, width, pixels.dtype)
    return resized if pixels.dtype == np.uint8 else resized.clip(0, 1)


def _interpolate(pixels: np.ndarray, height: int, width: int, dtype: DTypeLike) -> np.ndarray:
    import torch

    planes = torch.from_numpy(pixels.astype(dtype, order="C")).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(planes, (height, width), mode="bilinear", antialias=True)
    return resized.numpy().transpose(0, 2, 3, 1)
