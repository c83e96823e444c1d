"""What a pass needs of the parameters, for many layers in one launch.

Layers arrive as tuples of kernel arguments. A table of addresses would need a copy from the host.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import MOST_ELEMENTS
from fastcore_at.kernels.network.statistics import store_table, table_of
from fastcore_at.kernels.network.tiles import addressable, narrowed, widened
from fastcore_at.kernels.operator import Operator

# Keeps a launch's arguments well under the 4 kB limit.
_LAYERS = 32
_FP8_LARGEST = tl.constexpr(448.0)
_SMALLEST_PEAK = tl.constexpr(1e-20)


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _LAYERS) for start in range(0, count, _LAYERS))


@triton.jit
def _pick(options: tl.tuple, layer: tl.tensor) -> tl.tensor:
    picked = options[0]
    for index in tl.static_range(1, len(options)):
        picked = tl.where(layer == index, options[index], picked)
    return picked


@triton.jit
def _running_tables_kernel(
    tables: tl.tuple,
    means: tl.tuple,
    variances: tl.tuple,
    gammas: tl.tuple,
    betas: tl.tuple,
    epsilons: tl.tuple,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    layer = tl.program_id(1)
    channels = _pick(WIDTHS, layer)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < channels
    mean = tl.load(_pick(means, layer) + columns, inside, other=0.0)
    variance = tl.load(_pick(variances, layer) + columns, inside, other=1.0)
    gamma = tl.load(_pick(gammas, layer) + columns, inside, other=0.0)
    beta = tl.load(_pick(betas, layer) + columns, inside, other=0.0)
    store_table(
        _pick(tables, layer) + columns, channels, mean, variance, gamma, beta, _pick(epsilons, layer), inside
    )


def _tables_reference(
    means: list[Tensor],
    variances: list[Tensor],
    gammas: list[Tensor],
    betas: list[Tensor],
    epsilons: list[float],
) -> list[Tensor]:
    return [table_of(*layer)[None] for layer in zip(means, variances, gammas, betas, epsilons, strict=True)]


def _tables_fake(means: list[Tensor], *_: object) -> list[Tensor]:
    return [mean.new_empty(1, 4, len(mean)) for mean in means]


def _tables_triton(means: list[Tensor], *rest: Sequence[object]) -> list[Tensor]:
    tables = _tables_fake(means)
    for chunk in _chunks(len(means)):
        widths = tuple(map(len, means[chunk]))
        columns = (tuple(column[chunk]) for column in (tables, means, *rest))
        launch(
            _running_tables_kernel,
            (triton.cdiv(max(widths), 256), len(widths)),
            *columns,
            WIDTHS=widths,
            BLOCK=256,
        )
    return tables


running_tables: Operator[..., list[Tensor]] = Operator(
    "running_tables",
    reference=_tables_reference,
    triton=_tables_triton,
    fake=_tables_fake,
    accepts=lambda *columns: addressable(*itertools.chain(*columns)),
)
"""The eval-mode table of each batch-norm layer."""


@triton.jit
def _load_weights(source: tl.tensor, index: tl.tensor, layout: tl.tuple) -> tl.tensor:
    length, depth, padded, tap_stride, depth_stride = layout
    tap, channel = index // padded, index % padded
    inside = (index < length) & (channel < depth)
    return tl.load(source + tap * tap_stride + channel * depth_stride, inside, other=0.0).to(tl.float32)


@triton.jit
def _prepare_kernel(
    weights: tl.tuple,
    factors: tl.tuple,
    targets: tl.tuple,
    scales: tl.tuple,
    FIRST_ROWS: tl.constexpr,
    LENGTHS: tl.constexpr,
    DEPTHS: tl.constexpr,
    PADDED: tl.constexpr,
    ROW_STRIDES: tl.constexpr,
    TAP_STRIDES: tl.constexpr,
    DEPTH_STRIDES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each output channel of each layer."""
    layer = 0
    for later in tl.static_range(1, len(FIRST_ROWS)):
        layer += (tl.program_id(0) >= FIRST_ROWS[later]).to(tl.int32)
    row, length = tl.program_id(0) - _pick(FIRST_ROWS, layer), _pick(LENGTHS, layer)
    source = _pick(weights, layer) + row * _pick(ROW_STRIDES, layer)
    target = _pick(targets, layer) + row * length
    layout = (
        length,
        _pick(DEPTHS, layer),
        _pick(PADDED, layer),
        _pick(TAP_STRIDES, layer),
        _pick(DEPTH_STRIDES, layer),
    )
    factor = 1.0
    if factors is not None:
        factor = tl.load(_pick(factors, layer) + row)
    if scales is not None:
        peaks = tl.full((BLOCK,), _SMALLEST_PEAK, tl.float32)
        for start in range(0, length, BLOCK):
            peaks = tl.maximum(
                peaks, tl.abs(_load_weights(source, start + tl.arange(0, BLOCK), layout) * factor)
            )
        scale = tl.max(peaks) / _FP8_LARGEST
        tl.store(_pick(scales, layer) + row, scale)
        factor = factor / scale
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = _load_weights(source, index, layout) * factor
        tl.store(target + index, values.to(target.dtype.element_ty), index < length)


def _prepare_reference(
    weights: list[Tensor], factors: list[Tensor], depths: list[int], dtype: torch.dtype, scaled: bool
) -> list[Tensor]:
    prepared, scales = [], []
    for layer, (weight, depth) in enumerate(zip(weights, depths, strict=True)):
        values = widened(weight) * factors[layer].view(-1, 1, 1, 1) if factors else widened(weight)
        if scaled:
            scales.append(values.abs().amax((1, 2, 3)).clamp_min(_SMALLEST_PEAK.value) / _FP8_LARGEST.value)
            values = values / scales[-1].view(-1, 1, 1, 1)
        prepared.append(narrowed(F.pad(values, (0, depth - weight.shape[-1])), dtype))
    return prepared + scales


def _prepare_fake(
    weights: list[Tensor], factors: list[Tensor], depths: list[int], dtype: torch.dtype, scaled: bool
) -> list[Tensor]:
    prepared = [
        w.new_empty((*w.shape[:-1], depth), dtype=dtype) for w, depth in zip(weights, depths, strict=True)
    ]
    return prepared + [w.new_empty(len(w), dtype=torch.float32) for w in weights if scaled]


def _tap_stride(weight: Tensor) -> int:
    return weight.stride(2 if weight.shape[2] > 1 else 1)


def _prepare_triton(
    weights: list[Tensor], factors: list[Tensor], depths: list[int], dtype: torch.dtype, scaled: bool
) -> list[Tensor]:
    results = _prepare_fake(weights, factors, depths, dtype, scaled)
    prepared, scales = results[: len(weights)], results[len(weights) :]
    for chunk in _chunks(len(weights)):
        sources = weights[chunk]
        *first_rows, rows = itertools.accumulate(map(len, sources), initial=0)
        launch(
            _prepare_kernel,
            (rows,),
            *(tuple(column[chunk]) or None for column in (weights, factors, prepared, scales)),
            FIRST_ROWS=tuple(first_rows),
            LENGTHS=tuple(math.prod(target.shape[1:]) for target in prepared[chunk]),
            DEPTHS=tuple(source.shape[-1] for source in sources),
            PADDED=tuple(depths[chunk]),
            ROW_STRIDES=tuple(source.stride(0) for source in sources),
            TAP_STRIDES=tuple(map(_tap_stride, sources)),
            DEPTH_STRIDES=tuple(source.stride(3) for source in sources),
            BLOCK=1024,
        )
    return results


def _prepare_accepts(weights: list[Tensor], factors: list[Tensor], depths: list[int], *_: object) -> bool:
    evenly_spaced = all(w.shape[1] == 1 or w.stride(1) == w.shape[2] * _tap_stride(w) for w in weights)
    spans = [
        sum((size - 1) * stride for size, stride in zip(w.shape, w.stride(), strict=True)) for w in weights
    ]
    padded = [w.shape[:-1].numel() * depth for w, depth in zip(weights, depths, strict=True)]
    return evenly_spaced and max(*spans, *padded) <= MOST_ELEMENTS and addressable(*factors)


prepare_weights: Operator[..., list[Tensor]] = Operator(
    "prepare_weights",
    reference=_prepare_reference,
    triton=_prepare_triton,
    fake=_prepare_fake,
    accepts=_prepare_accepts,
)
"""Each (O, KH, KW, I) weight, of any strides: times its `factors` by row, padded to its depth, and cast.

With `scaled`, each row is scaled to fill e4m3's range, and the scales that undo it follow the weights.
"""
