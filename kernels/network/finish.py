"""The backward epilogue: add the skip gradient, pass the activation's gate, and take batch-norm's sums.

The sums are (groups, 1 + terms, C): of the gradient, then of the gradient times each standardised input.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import MOST_ELEMENTS
from fastcore_at.kernels.network.activation import apply_gate, gated
from fastcore_at.kernels.network.normalize_backward import standardized
from fastcore_at.kernels.network.tiles import (
    by_group,
    group_count,
    launch_over,
    load_channels,
    load_tile,
    locate,
    narrowed,
    present,
    store_partial,
    store_tile,
    summing,
    tile_count,
    tileable,
    wide_type,
    widened,
)
from fastcore_at.kernels.operator import Operator


@triton.jit
def _weighted_sum(
    gradient: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    mean = load_channels(table, tl.program_id(1) * 4, block, channels, gradient.shape[1])
    inverse_std = load_channels(table, tl.program_id(1) * 4 + 1, block, channels, gradient.shape[1])
    values = load_tile(x, rows, valid, block, channels, gradient.shape[1]).to(tl.float32)
    return tl.sum(gradient * (values - mean[None, :]), 0) * inverse_std


@triton.jit
def store_finished(
    gradient: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    other: tl.tensor,
    other_table: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    octets: tl.tensor,
    slot: tl.tensor,
    slots: tl.tensor,
) -> None:
    """`gradient` must be zero in the rows that are not `valid`."""
    channels = octets * 8
    if addend is not None:
        gradient += load_tile(addend, rows, valid, block, channels, gradient.shape[1]).to(tl.float32)
    if gate is not None:
        gradient = apply_gate(gradient, gate, rows, valid, block, octets)
    store_tile(out, gradient, rows, valid, block, channels)
    if x is not None:
        row = tl.program_id(1) * (2 if other is None else 3)
        store_partial(partials, tl.sum(gradient, 0), row, block, channels, slot, slots)
        total = _weighted_sum(gradient, x, table, rows, valid, block, channels)
        store_partial(partials, total, row + 1, block, channels, slot, slots)
        if other is not None:
            total = _weighted_sum(gradient, other, other_table, rows, valid, block, channels)
            store_partial(partials, total, row + 2, block, channels, slot, slots)


@triton.jit(do_not_specialize=["area", "pixels", "octets"])
def _finish_kernel(
    gradient: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    other: tl.tensor,
    other_table: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    area: tl.tensor,
    pixels: tl.tensor,
    octets: tl.tensor,
    POOLED: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    tile, rows, valid, block = locate(pixels, octets, PIXELS, CHANNELS)
    if POOLED:
        values = load_tile(gradient, rows // area, valid, block, octets * 8, CHANNELS).to(tl.float32) / area
    else:
        values = load_tile(gradient, rows, valid, block, octets * 8, CHANNELS).to(tl.float32)
    store_finished(
        values, addend, gate, x, table, other, other_table, out, partials,
        rows, valid, block, octets, tile, tl.cdiv(pixels, PIXELS),
    )  # fmt: skip


def empty_sums(out: Tensor, finishing: Sequence[Any], *slots: int) -> Tensor:
    """`finishing` is `finish_gradient`'s arguments from `addend` on. With `slots`, room for partial sums."""
    _, _, x, table, other, _, dtype = finishing
    shape = (0,) if x is None else (len(table), 2 if other is None else 3, out.shape[-1])
    return out.new_empty((*shape, *slots), dtype=wide_type(dtype))


@triton.jit(do_not_specialize=["slots"])
def _add_slots_kernel(partials: tl.tensor, sums: tl.tensor, slots: tl.tensor, TILES: tl.constexpr) -> None:
    total = tl.zeros((TILES,), tl.float32)
    for start in range(0, slots, TILES):
        slot = start + tl.arange(0, TILES)
        total += tl.load(partials + tl.program_id(0) * slots + slot, slot < slots, other=0.0)
    tl.store(sums + tl.program_id(0), tl.sum(total))


def add_slots(partials: Tensor) -> Tensor:
    if not partials.numel():
        return partials.new_empty(0)
    sums, slots = partials.new_empty(partials.shape[:-1]), partials.shape[-1]
    launch(_add_slots_kernel, (sums.numel(),), partials, sums, slots, **summing(slots))
    return sums


def _reference(
    gradient: Tensor,
    height: int,
    width: int,
    addend: Tensor | None,
    gate: Tensor | None,
    x: Tensor | None,
    table: Tensor | None,
    other: Tensor | None,
    other_table: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    values = widened(gradient)
    if gradient.ndim == 2:
        values = (values / (height * width))[:, None, None].expand(-1, height, width, -1)
    if addend is not None:
        values = values + widened(addend)
    if gate is not None:
        values = gated(values, gate)
    sums = values.new_empty(0)
    if x is not None and table is not None:
        grouped = by_group(values, len(table))
        rows = [grouped.sum(1), (grouped * standardized(x, table)).sum(1)]
        if other is not None and other_table is not None:
            rows.append((grouped * standardized(other, other_table)).sum(1))
        sums = torch.stack(rows, 1)
    out = narrowed(values, dtype)
    return out.clone() if out is gradient else out, sums


def _fake(gradient: Tensor, height: int, width: int, *finishing: Any) -> tuple[Tensor, Tensor]:
    out = gradient.new_empty((len(gradient), height, width, gradient.shape[-1]), dtype=finishing[-1])
    return out, empty_sums(out, finishing)


def _triton(gradient: Tensor, height: int, width: int, *finishing: Any) -> tuple[Tensor, Tensor]:
    out, _ = _fake(gradient, height, width, *finishing)
    groups = group_count(finishing[3])
    partials = empty_sums(out, finishing, tile_count(out, groups))
    tensors = (gradient, *finishing[:-1], out, present(partials))
    launch_over(_finish_kernel, out, groups, *tensors, height * width, POOLED=gradient.ndim == 2)
    return out, add_slots(partials)


def _accepts(gradient: Tensor, height: int, width: int, *finishing: Any) -> bool:
    return (
        tileable(gradient, *finishing)
        and len(gradient) * height * width * gradient.shape[-1] <= MOST_ELEMENTS
    )


finish_gradient: Operator[..., tuple[Tensor, Tensor]] = Operator(
    "finish_gradient", reference=_reference, triton=_triton, fake=_fake, accepts=_accepts
)
"""gate(gradient + addend), and its sums against `x` and `other`. An (N, C) gradient is a pool's."""
