"""How activations are cut into tiles of pixels by channels, and how they are stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import MOST_ELEMENTS

# Kernels get channels / 8 and multiply it back. That proves alignment without a build for each count.
OCTET = 8
TILE_PIXELS = 64


def addressable(*args: Any) -> bool:
    """Whether the tensors among `args` are contiguous, and small enough for 32-bit offsets."""
    return all(
        arg.is_contiguous() and arg.numel() <= MOST_ELEMENTS for arg in args if isinstance(arg, Tensor)
    )


def tileable(x: Tensor, *args: Any) -> bool:
    return x.shape[-1] % OCTET == 0 and addressable(x, *args)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type of arithmetic on values stored as `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_type(tensor.dtype))


def narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` as it is stored. FP8 saturates, as the GPU's conversion does."""
    if dtype.itemsize == 1:
        tensor = tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return tensor.to(dtype).contiguous()


def by_group(x: Tensor, groups: int) -> Tensor:
    """(groups, pixels, C), widened."""
    return widened(x).reshape(groups, -1, x.shape[-1])


def group_count(*tables: Tensor | None) -> int:
    return next((len(table) for table in tables if table is not None), 1)


def group_pixels(x: Tensor, groups: int) -> int:
    return x.numel() // x.shape[-1] // groups


def tile_count(x: Tensor, groups: int) -> int:
    return triton.cdiv(group_pixels(x, groups), TILE_PIXELS)


def present(tensor: Tensor) -> Tensor | None:
    """An operator's optional result, or None if it was not asked for."""
    return tensor if tensor.numel() else None


def summing(tiles: int) -> dict[str, int]:
    """How a program adds up one channel's partial sums. One warp needs no barrier."""
    return {"TILES": 256, "num_warps": 1} if tiles <= 256 else {"TILES": 1024, "num_warps": 4}


def launch_over(kernel: Any, x: Tensor, groups: int, *args: Any, **options: Any) -> None:
    """Launch a program for each tile of `x`. The kernel takes `pixels` and `octets` after `args`."""
    channels = x.shape[-1]
    block = min(64, triton.next_power_of_2(channels))
    grid = (tile_count(x, groups) * triton.cdiv(channels, block), groups)
    sizes = (group_pixels(x, groups), channels // OCTET)
    launch(kernel, grid, *args, *sizes, PIXELS=TILE_PIXELS, CHANNELS=block, num_warps=8, **options)


@triton.jit
def locate(pixels: tl.tensor, octets: tl.tensor, PIXELS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's tile number, pixel rows, which of them exist, and channel block.

    Grid axis 1 is the group, of `pixels` pixels: no tile straddles two.
    """
    blocks = tl.cdiv(octets * 8, CHANNELS)
    tile = tl.program_id(0) // blocks
    within = tile * PIXELS + tl.arange(0, PIXELS)
    return tile, tl.program_id(1) * pixels + within, within < pixels, tl.program_id(0) % blocks


@triton.jit
def _address(
    rows: tl.tensor, valid: tl.tensor, block: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    columns = block * WIDTH + tl.arange(0, WIDTH)
    return rows[:, None] * width + columns[None, :], valid[:, None] & (columns < width)[None, :]


@triton.jit
def load_tile(
    source: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    offsets, inside = _address(rows, valid, block, width, WIDTH)
    return tl.load(source + offsets, inside, other=0.0)


@triton.jit
def store_tile(
    target: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    width: tl.tensor,
) -> None:
    offsets, inside = _address(rows, valid, block, width, values.shape[1])
    tl.store(target + offsets, values.to(target.dtype.element_ty), inside)


@triton.jit
def load_channels(
    source: tl.tensor, row: tl.tensor, block: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """This tile's part of one row of a (rows, channels) matrix."""
    columns = block * CHANNELS + tl.arange(0, CHANNELS)
    return tl.load(source + row * channels + columns, columns < channels, other=0.0).to(tl.float32)


@triton.jit
def store_partial(
    partials: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    slot: tl.tensor,
    slots: tl.tensor,
) -> None:
    """Write this tile's own slot of (rows, channels, slots). A later launch adds the slots up in order."""
    columns = block * values.shape[0] + tl.arange(0, values.shape[0])
    tl.store(partials + (row * channels + columns) * slots + slot, values, columns < channels)
