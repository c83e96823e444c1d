"""PyTorch's own convolutions (cuDNN on a GPU), on our layout."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from fastcore_at.kernels.network.tiles import narrowed, widened
from fastcore_at.kernels.proof import cudnn_switch

Geometry = Sequence[int]
"""Stride, padding and dilation, each down and across, then the number of channel groups."""


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def output_shape(shape: Sequence[int], weight_shape: Sequence[int], geometry: Geometry) -> tuple[int, ...]:
    stride, padding, dilation = geometry[0:2], geometry[2:4], geometry[4:6]
    sizes = (
        (shape[1 + axis] + 2 * padding[axis] - dilation[axis] * (weight_shape[1 + axis] - 1) - 1)
        // stride[axis]
        + 1
        for axis in range(2)
    )
    return (shape[0], *sizes, weight_shape[0])


def _settings(geometry: Geometry) -> tuple[object, ...]:
    return geometry[0:2], geometry[2:4], geometry[4:6], False, (0, 0), geometry[6]


def _repeatable() -> AbstractContextManager[None]:
    """Some of cuDNN's algorithms add with atomics, in no fixed order."""
    return cudnn_switch("deterministic", True)


def _operand(tensor: Tensor) -> Tensor:
    # bf16 holds every FP8 value exactly.
    return channels_first(tensor.bfloat16() if tensor.itemsize == 1 else tensor)


def _unscaled(result: Tensor, weight_scale: Tensor | None) -> Tensor:
    result = channels_last(result).contiguous()
    return result if weight_scale is None else narrowed(widened(result) * weight_scale, result.dtype)


def convolution(x: Tensor, weight: Tensor, weight_scale: Tensor | None, geometry: Geometry) -> Tensor:
    with _repeatable():
        result = torch.ops.aten.convolution(_operand(x), _operand(weight), None, *_settings(geometry))
    return _unscaled(result, weight_scale)


def _gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, *wanted: bool
) -> list[Tensor]:
    with _repeatable():
        return torch.ops.aten.convolution_backward(gradient, x, weight, None, *_settings(geometry), wanted)


def data_gradient(
    gradient: Tensor, weight: Tensor, weight_scale: Tensor | None, geometry: Geometry, height: int, width: int
) -> Tensor:
    gradient = _operand(gradient)
    # Only its shape and layout are read.
    x = channels_first(gradient.new_empty(len(gradient), height, width, weight.shape[-1] * geometry[6]))
    return _unscaled(_gradients(gradient, x, _operand(weight), geometry, True, False, False)[0], weight_scale)


def weight_gradient(gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """In the module's own order of axes, (O, I, KH, KW)."""
    return _gradients(_operand(gradient), _operand(x), _operand(weight), geometry, False, True, False)[1]
