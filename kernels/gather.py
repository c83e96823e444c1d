"""Makes a training batch from data on the device: gather, crop, flip, Cutout and scaling in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.operator import Operator
from fastcore_at.kernels.philox import checked_key, words, words_reference

_BLOCK = 1024


def gather_batch(
    images: Tensor,
    index: Tensor,
    key: Tensor | None = None,
    stream: int = 0,
    *,
    pad: int = 0,
    flip: bool = False,
    cutout: int = 0,
) -> Tensor:
    """`images[index]` as a channels-last float32 batch in [0, 1].

    `images` is N x H x W x C, uint8 or float32. Each image is padded with `pad` zeros and cropped back at a
    random place, mirrored at even odds if `flip`, and given one square hole of side `cutout`.
    An index outside the data gives a black image, since checking it would wait for the device.
    """
    if images.ndim != 4 or images.dtype not in (torch.uint8, torch.float32) or not images.is_contiguous():
        raise ValueError("Images must be a contiguous N x H x W x C tensor of uint8 or float32.")
    if (index.ndim, index.dtype, index.device) != (1, torch.int64, images.device):
        raise ValueError(f"The index must be an int64 vector on {images.device}.")
    if pad < 0 or cutout < 0:
        raise ValueError("pad and cutout must not be negative.")
    return _operator(images, index.contiguous(), checked_key(key, images.device), stream, pad, flip, cutout)


def _empty_batch(images: Tensor, index: Tensor, *_: object) -> Tensor:
    return images.new_empty((index.shape[0], *images.shape[1:]), dtype=torch.float32).permute(0, 3, 1, 2)


def _reference(
    images: Tensor, index: Tensor, key: Tensor, stream: int, pad: int, flip: bool, cutout: int
) -> Tensor:
    count, height, width, _ = images.shape
    down, right, mirror, hole = words_reference(key, stream, len(index)).T[:, :, None, None]
    index = index[:, None, None]
    row = torch.arange(height, device=images.device)[:, None]
    column = torch.arange(width, device=images.device)
    cropped_column = torch.where(mirror >> 31 == 1, width - 1 - column, column) if flip else column
    source_row = row + (down * (2 * pad + 1) >> 32) - pad
    source_column = cropped_column + (right * (2 * pad + 1) >> 32) - pad
    centre = hole * (height * width) >> 32
    top, left = centre // width - cutout // 2, centre % width - cutout // 2
    kept = ~(_within(row - top, cutout) & _within(column - left, cutout))
    kept &= _within(source_row, height) & _within(source_column, width) & _within(index, count)
    source = ((index * height + source_row) * width + source_column) * kept
    pixels = images.flatten(0, 2).index_select(0, source.flatten()).view(*kept.shape, images.shape[3])
    out = _empty_batch(images, index)
    torch.div(
        pixels * kept[..., None], 255 if images.dtype == torch.uint8 else 1, out=out.permute(0, 2, 3, 1)
    )
    return out


def _within(position: Tensor, size: int) -> Tensor:
    return (position >= 0) & (position < size)


@triton.jit
def _below(word: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return ((word.to(tl.int64) * limit) >> 32).to(tl.int32)


@triton.jit(do_not_specialize=["stream", "count"])
def _gather_kernel(
    images: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    key: tl.tensor,
    stream: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAD: tl.constexpr,
    FLIP: tl.constexpr,
    CUTOUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = HEIGHT * WIDTH * CHANNELS
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    slot = (tl.program_id(0) // BLOCKS).to(tl.int64)
    at = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    sample = tl.load(index + slot)
    down, right, mirror, hole = words(key, stream, slot)
    row, column = at // (WIDTH * CHANNELS), at // CHANNELS % WIDTH
    source_row = row + _below(down, 2 * PAD + 1) - PAD
    source_column = tl.where(_below(mirror, 2) == 1, WIDTH - 1 - column, column) if FLIP else column
    source_column += _below(right, 2 * PAD + 1) - PAD
    kept = (source_row >= 0) & (source_row < HEIGHT) & (source_column >= 0) & (source_column < WIDTH)
    kept &= (sample >= 0) & (sample < count)
    if CUTOUT > 0:
        centre = _below(hole, HEIGHT * WIDTH)
        top, left = centre // WIDTH - CUTOUT // 2, centre % WIDTH - CUTOUT // 2
        kept &= (row < top) | (row >= top + CUTOUT) | (column < left) | (column >= left + CUTOUT)
    source = (source_row * WIDTH + source_column) * CHANNELS + at % CHANNELS
    pixels = tl.load(images + sample * SIZE + source, kept, 0).to(tl.float32)
    if images.dtype.element_ty == tl.uint8:
        pixels = tl.math.div_rn(pixels, tl.full((BLOCK,), 255.0, tl.float32))
    tl.store(out + slot * SIZE + at, pixels, at < SIZE)


def _on_triton(
    images: Tensor, index: Tensor, key: Tensor, stream: int, pad: int, flip: bool, cutout: int
) -> Tensor:
    count, height, width, channels = images.shape
    out = _empty_batch(images, index)
    grid = (len(index) * triton.cdiv(height * width * channels, _BLOCK),)
    shape = {"HEIGHT": height, "WIDTH": width, "CHANNELS": channels}
    augment = {"PAD": pad, "FLIP": flip, "CUTOUT": cutout}
    launch(_gather_kernel, grid, images, index, out, key, stream, count, **shape, **augment, BLOCK=_BLOCK)
    return out


_operator = Operator(
    "gather_batch",
    reference=_reference,
    triton=_on_triton,
    fake=_empty_batch,
    accepts=lambda images, index, *_: images.is_contiguous() and index.is_contiguous(),
)
