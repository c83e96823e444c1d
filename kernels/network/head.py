"""The classifier's head in one launch: a global average, then a Linear in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import MOST_ELEMENTS
from fastcore_at.kernels.network.tiles import OCTET, load_tile, narrowed, tileable, wide_type
from fastcore_at.kernels.operator import Operator

# Each program pools a whole image for a few classes. Beyond these sizes a reduction and cuBLAS do better.
_MOST_CLASSES, _MOST_PIXELS = 128, 256


@triton.jit(do_not_specialize=["area", "classes", "octets"])
def _head_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    features: tl.tensor,
    logits: tl.tensor,
    area: tl.tensor,
    classes: tl.tensor,
    octets: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    image, channels = tl.program_id(0), octets * 8
    labels = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    scores = tl.zeros((ROWS,), tl.float32)
    for block in range(tl.cdiv(channels, CHANNELS)):
        total = tl.zeros((ROWS, CHANNELS), tl.float32)
        for start in range(0, area, ROWS):
            pixels = start + tl.arange(0, ROWS)
            total += load_tile(x, image * area + pixels, pixels < area, block, channels, CHANNELS).to(
                tl.float32
            )
        pooled = tl.sum(total, 0) / area
        columns = block * CHANNELS + tl.arange(0, CHANNELS)
        is_mine = (columns < channels) & (tl.program_id(1) == 0)
        tl.store(features + image * channels + columns, pooled.to(features.dtype.element_ty), is_mine)
        scores += tl.sum(
            load_tile(weight, labels, labels < classes, block, channels, CHANNELS) * pooled[None, :], 1
        )
    if bias is not None:
        scores += tl.load(bias + labels, labels < classes, other=0.0)
    tl.store(logits + image * classes + labels, scores.to(logits.dtype.element_ty), labels < classes)


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    pooled = x.mean((1, 2), dtype=wide_type(x.dtype))
    return narrowed(pooled, dtype), narrowed(F.linear(pooled, weight, bias), dtype)


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), x.shape[-1], dtype=dtype), x.new_empty(len(x), len(weight), dtype=dtype)


def _triton(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    features, logits = _fake(x, weight, bias, dtype)
    sizes = (x.shape[1] * x.shape[2], len(weight), x.shape[-1] // OCTET)
    grid = (len(x), triton.cdiv(len(weight), 16))
    launch(_head_kernel, grid, x, weight, bias, features, logits, *sizes, ROWS=16, CHANNELS=256, num_warps=8)
    return features, logits


def _accepts(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    small = len(weight) <= _MOST_CLASSES and x.shape[1] * x.shape[2] <= _MOST_PIXELS
    return small and len(x) * len(weight) <= MOST_ELEMENTS and tileable(x, weight, bias)


classify: Operator[..., tuple[Tensor, Tensor]] = Operator(
    "classify", reference=_reference, triton=_triton, fake=_fake, accepts=_accepts
)
"""The pooled features of `x`, and their logits."""
