"""The gradient of batch-norm's input, from the sums that the kernel before it took."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.network.statistics import INVERSE_STD, MEAN, SCALE
from fastcore_at.kernels.network.tiles import (
    by_group,
    launch_over,
    load_channels,
    load_tile,
    locate,
    narrowed,
    store_tile,
    tileable,
    widened,
)
from fastcore_at.kernels.operator import Operator


@triton.jit
def _input_gradient(
    values: tl.tensor,
    table: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    term: tl.tensor,
    terms: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    group = tl.program_id(1)
    if sums is not None:
        mean = load_channels(table, group * 4, block, channels, CHANNELS)
        inverse_std = load_channels(table, group * 4 + 1, block, channels, CHANNELS)
        level = load_channels(sums, group * terms, block, channels, CHANNELS) / pixels
        slope = load_channels(sums, group * terms + term, block, channels, CHANNELS) / pixels * inverse_std
        centred = load_tile(x, rows, valid, block, channels, CHANNELS).to(tl.float32) - mean[None, :]
        values -= level[None, :] + centred * slope[None, :]
    return values * load_channels(table, group * 4 + 2, block, channels, CHANNELS)[None, :]


@triton.jit(do_not_specialize=["term", "terms", "pixels", "octets"])
def _normalize_backward_kernel(
    gradient: tl.tensor,
    table: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    other_table: tl.tensor,
    other: tl.tensor,
    other_out: tl.tensor,
    term: tl.tensor,
    terms: tl.tensor,
    pixels: tl.tensor,
    octets: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    _, rows, valid, block = locate(pixels, octets, PIXELS, CHANNELS)
    channels = octets * 8
    given = load_tile(gradient, rows, valid, block, channels, CHANNELS).to(tl.float32)
    values = _input_gradient(
        given, table, x, sums, term, terms, rows, valid, block, pixels, channels, CHANNELS
    )
    if addend is not None:
        values += load_tile(addend, rows, valid, block, channels, CHANNELS).to(tl.float32)
    store_tile(out, values, rows, valid, block, channels)
    if other is not None:
        values = _input_gradient(
            given, other_table, other, sums, 2, terms, rows, valid, block, pixels, channels, CHANNELS
        )
        store_tile(other_out, values, rows, valid, block, channels)


def standardized(x: Tensor, table: Tensor) -> Tensor:
    return (by_group(x, len(table)) - table[:, None, MEAN]) * table[:, None, INVERSE_STD]


def _backward_reference(
    gradient: Tensor,
    table: Tensor,
    x: Tensor | None,
    sums: Tensor | None,
    addend: Tensor | None,
    term: int,
    dtype: torch.dtype,
) -> Tensor:
    values = by_group(gradient, len(table))
    if x is not None and sums is not None:
        values = values - (sums[:, None, 0] + standardized(x, table) * sums[:, None, term]) / values.shape[1]
    values = (values * table[:, None, SCALE]).view(gradient.shape)
    return narrowed(values if addend is None else values + widened(addend), dtype)


def _backward_triton(
    gradient: Tensor,
    table: Tensor,
    x: Tensor | None,
    sums: Tensor | None,
    addend: Tensor | None,
    term: int,
    dtype: torch.dtype,
) -> Tensor:
    out = gradient.new_empty(gradient.shape, dtype=dtype)
    terms = 0 if sums is None else sums.shape[1]
    tensors = (gradient, table, x, sums, addend, out, None, None, None)
    launch_over(_normalize_backward_kernel, out, len(table), *tensors, term, terms)
    return out


normalize_backward: Operator[..., Tensor] = Operator(
    "normalize_backward",
    reference=_backward_reference,
    triton=_backward_triton,
    fake=lambda gradient, *args: gradient.new_empty(gradient.shape, dtype=args[-1]),
    accepts=tileable,
)
"""The gradient of batch-norm's input, plus `addend`.

`sums` are those of `finish_gradient`, and `term` is the row that belongs to `x`. Without `x` and `sums` the
statistics are constants, as in eval mode.
"""


def _pair_reference(
    gradient: Tensor,
    sums: Tensor,
    x: Tensor,
    table: Tensor,
    other: Tensor,
    other_table: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    return (
        _backward_reference(gradient, table, x, sums, None, 1, dtype),
        _backward_reference(gradient, other_table, other, sums, None, 2, dtype),
    )


def _pair_fake(gradient: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return gradient.new_empty(gradient.shape, dtype=args[-1]), gradient.new_empty(
        gradient.shape, dtype=args[-1]
    )


def _pair_triton(
    gradient: Tensor,
    sums: Tensor,
    x: Tensor,
    table: Tensor,
    other: Tensor,
    other_table: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    out, other_out = _pair_fake(gradient, dtype)
    tensors = (gradient, table, x, sums, None, out, other_table, other, other_out)
    launch_over(_normalize_backward_kernel, out, len(table), *tensors, 1, 3)
    return out, other_out


normalize_backward_pair: Operator[..., tuple[Tensor, Tensor]] = Operator(
    "normalize_backward_pair",
    reference=_pair_reference,
    triton=_pair_triton,
    fake=_pair_fake,
    accepts=tileable,
)
"""`normalize_backward` for both terms of a block with a projection, reading the gradient once."""
