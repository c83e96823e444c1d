"""Batch statistics, group by group: each tile's mean and spread, then one launch that combines them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.network.tiles import (
    TILE_PIXELS,
    by_group,
    group_pixels,
    launch_over,
    load_tile,
    locate,
    store_partial,
    summing,
    tileable,
)
from fastcore_at.kernels.operator import Operator

MEAN, INVERSE_STD, SCALE, SHIFT = range(4)
RUNNING = ("running_mean", "running_var", "batches")


def table_of(mean: Tensor, variance: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> Tensor:
    """The reference of `store_table`."""
    inverse_std = (variance + eps).rsqrt()
    scale = gamma * inverse_std
    return torch.stack([mean, inverse_std, scale, beta - mean * scale], -2)


@triton.jit
def store_table(
    column: tl.tensor,
    channels: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.tensor,
    inside: tl.tensor,
) -> None:
    inverse_std = 1.0 / tl.sqrt_rn(variance + eps)
    scale = gamma * inverse_std
    tl.store(column, mean, inside)
    tl.store(column + channels, inverse_std, inside)
    tl.store(column + 2 * channels, scale, inside)
    tl.store(column + 3 * channels, beta - mean * scale, inside)


@triton.jit
def store_moments(
    values: tl.tensor,
    moments: tl.tensor,
    tile: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
) -> None:
    """The tile's mean, and its squares about that mean: raw squares would cancel when the mean is large."""
    count = tl.minimum(pixels - tile * values.shape[0], values.shape[0])
    mean = tl.sum(tl.where(valid[:, None], values, 0.0), 0) / count
    centred = tl.where(valid[:, None], values - mean[None, :], 0.0)
    row, tiles = tl.program_id(1) * 2, tl.cdiv(pixels, values.shape[0])
    store_partial(moments, mean, row, block, channels, tile, tiles)
    store_partial(moments, tl.sum(centred * centred, 0), row + 1, block, channels, tile, tiles)


@triton.jit(do_not_specialize=["pixels", "octets"])
def _moments_kernel(
    x: tl.tensor,
    moments: tl.tensor,
    pixels: tl.tensor,
    octets: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    tile, rows, valid, block = locate(pixels, octets, PIXELS, CHANNELS)
    values = load_tile(x, rows, valid, block, octets * 8, CHANNELS).to(tl.float32)
    store_moments(values, moments, tile, valid, block, pixels, octets * 8)


@triton.jit(
    do_not_specialize=["groups", "pixels", "tile_pixels"],
    do_not_specialize_on_alignment=["gamma", "beta", *RUNNING],
)
def _combine_moments_kernel(
    moments: tl.tensor,
    table: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    groups: tl.tensor,
    pixels: tl.tensor,
    tile_pixels: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    channel, channels = tl.program_id(0), tl.num_programs(0)
    tiles = tl.cdiv(pixels, tile_pixels)
    weight, bias = tl.load(gamma + channel), tl.load(beta + channel)
    kept_mean, kept_variance = tl.load(running_mean + channel), tl.load(running_var + channel)
    seen = tl.load(batches, channel == 0, other=0)
    for group in range(groups):
        means = moments + (group * 2 * channels + channel) * tiles
        # Sums are taken about the first tile's mean, which lies within the data's own spread.
        pivot = tl.load(means)
        total, squares = tl.zeros((TILES,), tl.float32), tl.zeros((TILES,), tl.float32)
        for start in range(0, tiles, TILES):
            tile = start + tl.arange(0, TILES)
            count = tl.where(tile < tiles, tl.minimum(pixels - tile * tile_pixels, tile_pixels), 0)
            offset = tl.load(means + tile, tile < tiles, other=0.0) - pivot
            total += count * offset
            squares += (
                tl.load(means + channels * tiles + tile, tile < tiles, other=0.0) + count * offset * offset
            )
        drift = tl.sum(total) / pixels
        mean, variance = pivot + drift, tl.sum(squares) / pixels - drift * drift
        variance = tl.where(variance < 0, 0.0, variance)
        store_table(table + group * 4 * channels + channel, channels, mean, variance, weight, bias, eps, None)
        kept_mean += momentum * (mean - kept_mean)
        kept_variance += momentum * (variance * pixels / (pixels - 1) - kept_variance)
    # Every thread has read the old values before one of them writes the new.
    tl.debug_barrier()
    tl.store(running_mean + channel, kept_mean)
    tl.store(running_var + channel, kept_variance)
    tl.store(batches, seen + groups, channel == 0)


def empty_moments(x: Tensor, groups: int, tile_pixels: int) -> Tensor:
    tiles = triton.cdiv(group_pixels(x, groups), tile_pixels)
    return x.new_empty((groups, 2, x.shape[-1], tiles), dtype=torch.float32)


def empty_table(groups: int, gamma: Tensor) -> Tensor:
    return gamma.new_empty((groups, 4, len(gamma)))


def combine_moments(x: Tensor, moments: Tensor, tile_pixels: int, gamma: Tensor, *norm: Any) -> Tensor:
    """The table of `x`. `norm` is the rest of `measure`'s arguments, from beta on."""
    groups = len(moments)
    table = empty_table(groups, gamma)
    sizes = (groups, group_pixels(x, groups), tile_pixels)
    shape = summing(moments.shape[-1])
    launch(_combine_moments_kernel, (len(gamma),), moments, table, gamma, *norm, *sizes, **shape)
    return table


def running_together(results: list[Tensor]) -> list[Tensor]:
    """For the proof: a running mean may be all but zero, and its error counts against the spread."""
    *returned, mean, variance, batches = results
    return [*returned, torch.stack([mean, variance.sqrt()]), batches]


def _reference(
    x: Tensor,
    groups: int,
    gamma: Tensor,
    beta: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    momentum: float,
    eps: float,
) -> Tensor:
    variances, means = torch.var_mean(by_group(x, groups), 1, correction=0)
    pixels = group_pixels(x, groups)
    for mean, variance in zip(means, variances, strict=True):
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * (pixels / (pixels - 1)), momentum)
    batches.add_(groups)
    return table_of(means, variances, gamma, beta, eps)


def _triton(x: Tensor, groups: int, *norm: Any) -> Tensor:
    moments = empty_moments(x, groups, TILE_PIXELS)
    launch_over(_moments_kernel, x, groups, x, moments)
    return combine_moments(x, moments, TILE_PIXELS, *norm)


measure: Operator[..., Tensor] = Operator(
    "measure",
    reference=_reference,
    triton=_triton,
    fake=lambda x, groups, gamma, *_: empty_table(groups, gamma),
    mutates=RUNNING,
    accepts=tileable,
    judged=running_together,
)
"""The table of each group of `x`. The running statistics see the groups in order."""
