"""Convolutions with their neighbours fused. For each shape the tuner picks Triton or cuDNN plus epilogue."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore_at.kernels.layout import MOST_ELEMENTS
from fastcore_at.kernels.network import gemm, library
from fastcore_at.kernels.network.activation import activated, empty_results
from fastcore_at.kernels.network.finish import add_slots, empty_sums, finish_gradient
from fastcore_at.kernels.network.library import Geometry, output_shape
from fastcore_at.kernels.network.normalize import launch_normalize
from fastcore_at.kernels.network.statistics import (
    RUNNING,
    combine_moments,
    empty_moments,
    empty_table,
    measure,
    running_together,
)
from fastcore_at.kernels.network.tiles import (
    OCTET,
    addressable,
    group_count,
    present,
    wide_type,
    widened,
)
from fastcore_at.kernels.network.tiling import Product, Tiling
from fastcore_at.kernels.network.tuner import LIBRARY, Candidates, Tuned
from fastcore_at.kernels.proof import noise_like

Pair = tuple[Tensor, Tensor]


def suits_triton(kernel_size: tuple[int, ...], geometry: Geometry) -> bool:
    """3x3 or 1x1, stride 1 or 2, padded to keep the size, and neither dilated nor grouped."""
    size, stride = kernel_size[0], geometry[0]
    plain = (stride, stride, size // 2, size // 2, 1, 1, 1)
    return tuple(kernel_size) in ((1, 1), (3, 3)) and stride in (1, 2) and tuple(geometry) == plain


def _candidates(
    product: Product, geometry: Geometry, by_triton: Callable[..., Pair], by_library: Callable[..., Pair]
) -> Candidates:
    tilings = product.tilings() if suits_triton(product.weight.shape[1:3], geometry) else []
    return {**{str(tiling): functools.partial(by_triton, tiling) for tiling in tilings}, LIBRARY: by_library}


def _telling(operand: Tensor) -> Tensor:
    """`operand`, or noise if any product of it would pass a proof."""
    peak = float(widened(operand).abs().max()) if operand.numel() else 1.0
    return operand if 0 < peak < math.inf else noise_like(operand, 0, 1 / 8)


def _exercised(source: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    """At first, a batch-norm scale of 0 blanks gradients and folded weights, and fp16 gradients overflow."""
    return _telling(source), _telling(weight), *rest


def _forward_product(args: Sequence[Any], groups: int) -> Product:
    x, weight, _, geometry, _, residual = args[:6]
    return Product(x, weight, True, False, geometry[0], x.shape[1:3], groups, light=residual is None)


def _forward_accepts(x: Tensor, weight: Tensor, weight_scale: Any, geometry: Geometry, *rest: Any) -> bool:
    fits = math.prod(output_shape(x.shape, weight.shape, geometry)) <= MOST_ELEMENTS
    return fits and len(weight) % OCTET == 0 and addressable(x, weight, weight_scale, *rest)


def _reference(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    geometry: list[int],
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
    keep_gate: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    values = widened(library.convolution(x, weight, weight_scale, geometry))
    for term in (bias, residual):
        values = values if term is None else values + widened(term)
    return activated(values, activation, keep_gate, dtype)


def _fake(x: Tensor, weight: Tensor, weight_scale: Any, geometry: Geometry, *rest: Any) -> Pair:
    return empty_results(x, output_shape(x.shape, weight.shape, geometry), *rest[2:])


def _by_triton(tiling: Tiling, *args: Any) -> Pair:
    _, _, weight_scale, _, bias, residual, activation, _, _ = args
    out, gate = _fake(*args)
    tensors = (weight_scale, bias, residual, out, present(gate), None)
    _forward_product(args, 1).launch(gemm.forward_kernel, tiling, *tensors, ACTIVATION=activation)
    return out, gate


def _by_library(*args: Any) -> Pair:
    bias, residual, activation, keep_gate, dtype = args[4:]
    values = library.convolution(*args[:4])
    if bias is None and residual is None and not activation and values.dtype == dtype:
        return values, values.new_empty(0, dtype=torch.uint8)
    return launch_normalize(values, None, residual, None, activation, keep_gate, dtype, bias=bias)


convolve: Tuned[Pair] = Tuned(
    "convolve",
    lambda *args: _candidates(_forward_product(args, 1), args[3], _by_triton, _by_library),
    reference=_reference,
    fake=_fake,
    accepts=_forward_accepts,
    exercised=_exercised,
    packs_bits=True,
)
"""activation(conv(x) * weight_scale + bias + residual), and its gate."""


def _measuring_reference(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    geometry: list[int],
    bias: Tensor | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    groups: int,
    gamma: Tensor,
    beta: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    out, _ = _reference(x, weight, weight_scale, geometry, bias, residual, "", False, dtype)
    return out, measure.reference(out, groups, gamma, beta, running_mean, running_var, batches, momentum, eps)


def _measuring_fake(*args: Any) -> Pair:
    dtype, groups, gamma = args[6:9]
    return _fake(*args[:6], "", False, dtype)[0], empty_table(groups, gamma)


def _measuring_by_triton(tiling: Tiling, *args: Any) -> Pair:
    _, _, weight_scale, _, bias, residual, dtype, groups, *norm = args
    out, _ = _fake(*args[:6], "", False, dtype)
    moments = empty_moments(out, groups, tiling.pixels)
    tensors = (weight_scale, bias, residual, out, None, moments)
    _forward_product(args, groups).launch(gemm.forward_kernel, tiling, *tensors, ACTIVATION="")
    return out, combine_moments(out, moments, tiling.pixels, *norm)


def _measuring_by_library(*args: Any) -> Pair:
    out, _ = _by_library(*args[:6], "", False, args[6])
    return out, measure.triton(out, *args[7:])


convolve_and_measure: Tuned[Pair] = Tuned(
    "convolve_and_measure",
    lambda *args: _candidates(
        _forward_product(args, args[7]), args[3], _measuring_by_triton, _measuring_by_library
    ),
    reference=_measuring_reference,
    fake=_measuring_fake,
    mutates=RUNNING,
    judged=running_together,
    accepts=_forward_accepts,
    exercised=_exercised,
)
"""`convolve` without an activation, and `measure` of its result."""


def _backward_reference(
    gradient: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    geometry: list[int],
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
    values = library.data_gradient(gradient, weight, weight_scale, geometry, height, width)
    return finish_gradient.reference(values, height, width, addend, gate, x, table, other, other_table, dtype)


def _input_shape(gradient: Tensor, weight: Tensor, _: Any, geometry: Geometry, *rest: Any) -> tuple[int, ...]:
    return len(gradient), rest[0], rest[1], weight.shape[-1] * geometry[6]


def _backward_fake(*args: Any) -> Pair:
    out = args[0].new_empty(_input_shape(*args), dtype=args[-1])
    return out, empty_sums(out, args[6:])


def _backward_product(*args: Any) -> Product:
    gradient, weight, weight_scale, geometry, height, width, addend, _, x, table = args[:10]
    # FP8 products need the summed axis last in memory, so those weights come transposed.
    transposed = not weight.is_contiguous()
    stored = weight.transpose(0, 3) if transposed else weight
    light = all(operand is None for operand in (weight_scale, addend, x))
    return Product(
        gradient, stored, transposed, True, geometry[0], (height, width), group_count(table), light
    )


def _backward_accepts(*args: Any) -> bool:
    shape = _input_shape(*args)
    fits = math.prod(shape) <= MOST_ELEMENTS and shape[-1] % OCTET == 0
    return fits and addressable(args[0], _backward_product(*args).weight, *args[2:])


def _backward_by_triton(tiling: Tiling, *args: Any) -> Pair:
    product, (out, _) = _backward_product(*args), _backward_fake(*args)
    partials = empty_sums(out, args[6:], product.slots(tiling))
    tensors = (args[2], *args[6:-1], out, present(partials))
    product.launch(gemm.backward_kernel, tiling, *tensors, DEPTH_LAST=product.depth_last)
    return out, add_slots(partials)


def _backward_by_library(*args: Any) -> Pair:
    values = library.data_gradient(*args[:6])
    *operands, dtype = args[6:]
    if values.dtype == dtype and all(operand is None for operand in operands):
        return values, values.new_empty(0, dtype=wide_type(dtype))
    return finish_gradient.triton(values, *args[4:])


convolve_backward: Tuned[Pair] = Tuned(
    "convolve_backward",
    lambda *args: _candidates(_backward_product(*args), args[3], _backward_by_triton, _backward_by_library),
    reference=_backward_reference,
    fake=_backward_fake,
    accepts=_backward_accepts,
    exercised=_exercised,
)
"""`finish_gradient` of the gradient of a convolution's input, whose size is `height` x `width`."""
