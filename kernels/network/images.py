"""Brings batches into the kernels' layout: joined, channels last, padded and cast."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.kernels.launch import LONGEST_LATER_AXIS, launch
from fastcore_at.kernels.layout import MOST_ELEMENTS
from fastcore_at.kernels.network.library import channels_last
from fastcore_at.kernels.network.tiles import OCTET, narrowed, store_tile
from fastcore_at.kernels.operator import Operator


@triton.jit(do_not_specialize=["pixels", "height", "width", "channels", "octets"])
def _pack_kernel(
    source: tl.tensor,
    out: tl.tensor,
    image_stride: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    octets: tl.tensor,
    PIXELS: tl.constexpr,
) -> None:
    rows, block = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS), tl.program_id(1)
    columns = block * 8 + tl.arange(0, 8)
    # 64-bit, since a small view may stride across a large tensor.
    image, down, across = (
        (rows // width // height).to(tl.int64),
        (rows // width % height).to(tl.int64),
        rows % width,
    )
    starts = image * image_stride + down * row_stride + across.to(tl.int64) * column_stride
    offsets = starts[:, None] + columns.to(tl.int64)[None, :] * channel_stride
    values = tl.load(source + offsets, (rows < pixels)[:, None] & (columns < channels)[None, :], other=0.0)
    store_tile(out, values.to(tl.float32), rows, rows < pixels, block, octets * 8)


def _reference(batches: list[Tensor], channels: int, dtype: torch.dtype) -> Tensor:
    joined = channels_last(torch.cat(batches))
    return narrowed(F.pad(joined, (0, channels - joined.shape[-1])), dtype)


def _fake(batches: list[Tensor], channels: int, dtype: torch.dtype) -> Tensor:
    return batches[0].new_empty((sum(map(len, batches)), *batches[0].shape[2:], channels), dtype=dtype)


def _triton(batches: list[Tensor], channels: int, dtype: torch.dtype) -> Tensor:
    out = _fake(batches, channels, dtype)
    for batch, part in zip(batches, out.split([len(batch) for batch in batches]), strict=True):
        images, given, height, width = batch.shape
        pixels, octets = images * height * width, channels // OCTET
        sizes = (pixels, height, width, given, octets)
        launch(
            _pack_kernel, (triton.cdiv(pixels, 256), octets), batch, part, *batch.stride(), *sizes, PIXELS=256
        )
    return out


def _accepts(batches: list[Tensor], channels: int, dtype: torch.dtype) -> bool:
    pixels = sum(batch.numel() // batch.shape[1] for batch in batches)
    return (
        channels % OCTET == 0
        and channels // OCTET <= LONGEST_LATER_AXIS
        and pixels * channels <= MOST_ELEMENTS
    )


pack_images: Operator[..., Tensor] = Operator(
    "pack_images", reference=_reference, triton=_triton, fake=_fake, accepts=_accepts
)
"""(N, C, H, W) batches of any strides, as one (N, H, W, channels) tensor."""
