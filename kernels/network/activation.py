"""The forward epilogue that convolutions and batch-norm share: activate, store, and keep a gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.kernels.network.tiles import OCTET, load_tile, narrowed, store_tile


def _bit_positions(like: Tensor) -> Tensor:
    return torch.arange(OCTET, dtype=torch.uint8, device=like.device)


def empty_results(
    like: Tensor, shape: tuple[int, ...], activation: str, keep_gate: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    out = like.new_empty(shape, dtype=dtype)
    if not (keep_gate and activation):
        return out, like.new_empty(0, dtype=torch.uint8)
    if activation == "relu":
        return out, like.new_empty((*shape[:-1], shape[-1] // OCTET), dtype=torch.uint8)
    return out, torch.empty_like(out)


def activated(values: Tensor, activation: str, keep_gate: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The reference of `store_activated`."""
    gate = values.new_empty(0, dtype=torch.uint8)
    if activation == "relu":
        if keep_gate:
            bits = (values > 0).unflatten(-1, (-1, OCTET)).to(torch.uint8)
            gate = (bits << _bit_positions(values)).sum(-1, dtype=torch.uint8).contiguous()
        values = F.relu(values)
    elif activation == "silu":
        if keep_gate:
            sigmoid = values.sigmoid()
            gate = narrowed(sigmoid * (1 + values * (1 - sigmoid)), dtype)
        values = F.silu(values)
    return narrowed(values, dtype), gate


def gated(gradient: Tensor, gate: Tensor) -> Tensor:
    """The reference of `apply_gate`."""
    if gate.dtype != torch.uint8:
        return gradient * gate.to(gradient.dtype)
    bits = (gate.unsqueeze(-1) >> _bit_positions(gate)) & 1
    return torch.where(bits.flatten(-2).bool(), gradient, 0)


@triton.jit
def store_activated(
    values: tl.tensor,
    out: tl.tensor,
    gate: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    octets: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    if ACTIVATION == "relu":
        if gate is not None:
            bits = tl.reshape((values > 0).to(tl.int32), (values.shape[0], values.shape[1] // 8, 8))
            store_tile(gate, tl.sum(bits << tl.arange(0, 8)[None, None, :], 2), rows, valid, block, octets)
        # Not tl.maximum, which would hide a NaN.
        values = tl.where(values < 0, 0.0, values)
    elif ACTIVATION == "silu":
        sigmoid = tl.sigmoid(values)
        if gate is not None:
            store_tile(gate, sigmoid * (1 + values * (1 - sigmoid)), rows, valid, block, octets * 8)
        values = values * sigmoid
    store_tile(out, values, rows, valid, block, octets * 8)


@triton.jit
def apply_gate(
    gradient: tl.tensor,
    gate: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    octets: tl.tensor,
) -> tl.tensor:
    if gate.dtype.element_ty == tl.uint8:
        packed = load_tile(gate, rows, valid, block, octets, gradient.shape[1] // 8).to(tl.int32)
        bits = (packed[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1
        gradient = tl.where(tl.reshape(bits, gradient.shape) != 0, gradient, 0.0)
    else:
        gradient *= load_tile(gate, rows, valid, block, octets * 8, gradient.shape[1]).to(tl.float32)
    return gradient
