"""Batch-norm, residual add and activation in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.network.activation import activated, empty_results, store_activated
from fastcore_at.kernels.network.statistics import SCALE, SHIFT
from fastcore_at.kernels.network.tiles import (
    by_group,
    group_count,
    launch_over,
    load_channels,
    load_tile,
    locate,
    present,
    tileable,
    widened,
)
from fastcore_at.kernels.operator import Operator


@triton.jit
def _load_term(
    x: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    values = load_tile(x, rows, valid, block, channels, CHANNELS).to(tl.float32)
    if table is not None:
        scale = load_channels(table, tl.program_id(1) * 4 + 2, block, channels, CHANNELS)
        shift = load_channels(table, tl.program_id(1) * 4 + 3, block, channels, CHANNELS)
        values = values * scale[None, :] + shift[None, :]
    return values


@triton.jit(do_not_specialize=["pixels", "octets"])
def _normalize_kernel(
    x: tl.tensor,
    table: tl.tensor,
    other: tl.tensor,
    other_table: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    gate: tl.tensor,
    pixels: tl.tensor,
    octets: tl.tensor,
    ACTIVATION: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    _, rows, valid, block = locate(pixels, octets, PIXELS, CHANNELS)
    values = _load_term(x, table, rows, valid, block, octets * 8, CHANNELS)
    if bias is not None:
        values += load_channels(bias, 0, block, octets * 8, CHANNELS)[None, :]
    if other is not None:
        values += _load_term(other, other_table, rows, valid, block, octets * 8, CHANNELS)
    store_activated(values, out, gate, rows, valid, block, octets, ACTIVATION)


def _term(x: Tensor, table: Tensor | None) -> Tensor:
    if table is None:
        return widened(x)
    return torch.addcmul(table[:, None, SHIFT], by_group(x, len(table)), table[:, None, SCALE]).view(x.shape)


def _normalize_reference(
    x: Tensor,
    table: Tensor | None,
    other: Tensor | None,
    other_table: Tensor | None,
    activation: str,
    keep_gate: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    values = _term(x, table)
    if other is not None:
        values = values + _term(other, other_table)
    return activated(values, activation, keep_gate, dtype)


def launch_normalize(
    x: Tensor,
    table: Tensor | None,
    other: Tensor | None,
    other_table: Tensor | None,
    *epilogue: Any,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """With `bias`, it is the epilogue of a convolution that cuDNN ran."""
    out, gate = empty_results(x, x.shape, *epilogue)
    tensors = (x, table, other, other_table, bias, out, present(gate))
    launch_over(_normalize_kernel, x, group_count(table, other_table), *tensors, ACTIVATION=epilogue[0])
    return out, gate


normalize: Operator[..., tuple[Tensor, Tensor]] = Operator(
    "normalize",
    reference=_normalize_reference,
    triton=launch_normalize,
    fake=lambda x, table, other, other_table, *epilogue: empty_results(x, x.shape, *epilogue),
    accepts=tileable,
    packs_bits=True,
)
"""activation(norm(x) + norm(other)), and its gate. A term without a table is added as it is."""
