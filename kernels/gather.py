"""Makes a training batch from data on the device: gather, crop, flip, Cutout and scaling in one pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import sample_size, walkable
from fastcore_at.kernels.operator import Operator
from fastcore_at.kernels.philox import below, checked_key, repays_numba, words, words_reference

_BLOCK = 1024
_MOST_PIXELS = 2**24


class Crop(NamedTuple):
    """Where each image of a batch was cut from its padded canvas."""

    places: Tensor
    """For each image: its top row, its left column, and 1 if it was mirrored."""
    pad: int

    def pixels(self, height: int, width: int) -> Tensor:
        """For each image, the flat canvas position of each of its pixels."""
        row, column = _canvas_positions(self.places, height, width)
        return (row * (width + 2 * self.pad) + column).flatten(1)


def gather_batch(
    images: Tensor,
    index: Tensor,
    key: Tensor | None = None,
    stream: int = 0,
    *,
    pad: int = 0,
    flip: bool = False,
    cutout: int = 0,
    fill: float = 0.0,
) -> Tensor:
    """`images[index]` as a channels-last float32 batch in [0, 1].

    `images` is N x H x W x C, uint8 or float32. Each image is padded by `pad` pixels of `fill` and cropped
    back at a random place, mirrored at even odds if `flip`, and given one black square hole of side `cutout`.
    An index outside the data gives a blank image, since checking it would wait for the device.
    """
    return gather_crops(images, index, key, stream, pad, flip, cutout, fill)[0]


def gather_crops(
    images: Tensor,
    index: Tensor,
    key: Tensor | None,
    stream: int,
    pad: int,
    flip: bool,
    cutout: int,
    fill: float,
) -> tuple[Tensor, Crop]:
    if images.ndim != 4 or images.dtype not in (torch.uint8, torch.float32) or not images.is_contiguous():
        raise ValueError("Images must be a contiguous N x H x W x C tensor of uint8 or float32.")
    if (index.ndim, index.dtype, index.device) != (1, torch.int64, images.device):
        raise ValueError(f"The index must be an int64 vector on {images.device}.")
    if 0 in images.shape[1:] or (images.shape[0] == 0 and index.shape[0] > 0):
        raise ValueError(f"There are no pixels to gather from shape {tuple(images.shape)}.")
    if not (0 <= pad <= _MOST_PIXELS and 0 <= cutout <= _MOST_PIXELS):
        raise ValueError(f"pad and cutout must not be negative, or above {_MOST_PIXELS:,}.")
    key = checked_key(key, images.device)
    batch, places = _operator(
        images.detach(), index.contiguous(), key, stream, pad, flip, cutout, float(fill)
    )
    return batch, Crop(places, pad)


def _empty_batch(images: Tensor, index: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch = images.new_empty((index.shape[0], *images.shape[1:]), dtype=torch.float32)
    return batch.permute(0, 3, 1, 2), index.new_empty((index.shape[0], 3))


def _canvas_positions(places: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    top, left, mirrored = places.T[:, :, None, None]
    row, column = (
        torch.arange(height, device=places.device)[:, None],
        torch.arange(width, device=places.device),
    )
    return top + row, left + torch.where(mirrored == 1, width - 1 - column, column)


def _reference(
    images: Tensor, index: Tensor, key: Tensor, stream: int, pad: int, flip: bool, cutout: int, fill: float
) -> tuple[Tensor, Tensor]:
    count, height, width, channels = images.shape
    out, places = _empty_batch(images, index)
    down, right, mirror, hole = words_reference(key, stream, len(index)).T
    torch.stack(
        (down * (2 * pad + 1) >> 32, right * (2 * pad + 1) >> 32, (mirror >> 31) * flip), 1, out=places
    )
    row, column = (position - pad for position in _canvas_positions(places, height, width))
    index = index[:, None, None]
    inside = _within(row, height) & _within(column, width) & _within(index, count)
    source = ((index * height + row) * width + column) * inside
    pixels = out.permute(0, 2, 3, 1)
    chosen = images.flatten(0, 2).index_select(0, source.flatten()).view(*inside.shape, channels)
    torch.div(chosen, 255 if images.dtype == torch.uint8 else 1, out=pixels).masked_fill_(
        ~inside[..., None], fill
    )
    if cutout:
        centre = (hole * (height * width) >> 32)[:, None, None]
        rows = torch.arange(height, device=images.device)[:, None] - (centre // width - cutout // 2)
        columns = torch.arange(width, device=images.device) - (centre % width - cutout // 2)
        pixels.masked_fill_((_within(rows, cutout) & _within(columns, cutout))[..., None], 0)
    return out, places


def _within(position: Tensor, size: int) -> Tensor:
    return (position >= 0) & (position < size)


@triton.jit(do_not_specialize=["stream", "count"])
def _gather_kernel(
    images: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    key: tl.tensor,
    stream: tl.tensor,
    count: tl.tensor,
    fill: tl.tensor,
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
    top, left, mirrored = below(down, 2 * PAD + 1), below(right, 2 * PAD + 1), below(mirror, 1 + FLIP)
    if tl.program_id(0) % BLOCKS == 0:
        tl.store(places + slot * 3, top)
        tl.store(places + slot * 3 + 1, left)
        tl.store(places + slot * 3 + 2, mirrored)
    row, column = at // (WIDTH * CHANNELS), at // CHANNELS % WIDTH
    source_row = row + top - PAD
    source_column = tl.where(mirrored == 1, WIDTH - 1 - column, column) + left - PAD
    inside = (source_row >= 0) & (source_row < HEIGHT) & (source_column >= 0) & (source_column < WIDTH)
    inside &= (sample >= 0) & (sample < count)
    source = (source_row * WIDTH + source_column) * CHANNELS + at % CHANNELS
    pixels = tl.load(images + sample * SIZE + source, inside, 0).to(tl.float32)
    if images.dtype.element_ty == tl.uint8:
        pixels = tl.math.div_rn(pixels, tl.full((BLOCK,), 255.0, tl.float32))
    pixels = tl.where(inside, pixels, fill)
    if CUTOUT > 0:
        centre = below(hole, HEIGHT * WIDTH)
        rows, columns = row - (centre // WIDTH - CUTOUT // 2), column - (centre % WIDTH - CUTOUT // 2)
        pixels = tl.where((rows >= 0) & (rows < CUTOUT) & (columns >= 0) & (columns < CUTOUT), 0.0, pixels)
    tl.store(out + slot * SIZE + at, pixels, at < SIZE)


def _on_triton(
    images: Tensor, index: Tensor, key: Tensor, stream: int, pad: int, flip: bool, cutout: int, fill: float
) -> tuple[Tensor, Tensor]:
    count, height, width, channels = images.shape
    results = _empty_batch(images, index)
    grid = (len(index) * triton.cdiv(height * width * channels, _BLOCK),)
    options = {
        "HEIGHT": height,
        "WIDTH": width,
        "CHANNELS": channels,
        "PAD": pad,
        "FLIP": int(flip),
        "CUTOUT": cutout,
    }
    launch(_gather_kernel, grid, images, index, *results, key, stream, count, fill, **options, BLOCK=_BLOCK)
    return results


def _on_host(
    images: Tensor, index: Tensor, key: Tensor, stream: int, pad: int, flip: bool, cutout: int, fill: float
) -> tuple[Tensor, Tensor]:
    from fastcore_at.kernels.host import gather

    out, places = _empty_batch(images, index)
    rows, out_rows = images.flatten(2).numpy(), out.permute(0, 2, 3, 1).flatten(2).numpy()
    gather(rows, index.numpy(), key.numpy(), stream, pad, flip, cutout, fill, out_rows, places.numpy())
    return out, places


def _host_body(images: Tensor, index: Tensor, *_: object) -> Callable[..., tuple[Tensor, Tensor]] | None:
    is_rgb = images.dtype == torch.uint8 and images.shape[3] == 3
    return _on_host if is_rgb and repays_numba(len(index) * sample_size(images)) else None


_operator = Operator(
    "gather_batch",
    reference=_reference,
    triton=_on_triton,
    fake=_empty_batch,
    host=_host_body,
    accepts=lambda images, index, *_: images.is_contiguous() and index.is_contiguous() and walkable(images),
    # That would copy the whole data set, in float64.
    widens=False,
)
