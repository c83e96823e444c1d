"""SGD and gated weight averaging, in one pass over flat buffers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.operator import Operator

_BLOCK = 1024


def sgd_average(
    weights: Tensor,
    gradient: Tensor | None = None,
    velocity: Tensor | None = None,
    rates: Tensor | None = None,
    *,
    gradient_scale: Tensor | None = None,
    average: Tensor | None = None,
    blend: Tensor | None = None,
    nesterov: bool = False,
) -> None:
    """Take torch.optim.SGD's step in place, then move `average` by the share `blend` towards the weights.

    Whatever changes between steps is a device tensor, so a graph can replay the call. `rates` holds the
    learning rate, momentum and weight decay. `gradient_scale` multiplies the gradient; unless it is positive
    the step is skipped. A `blend` of 0 is a closed gate. Without `gradient`, only the average moves.
    """
    if not (gradient is None) == (velocity is None) == (rates is None) or (average is None) != (
        blend is None
    ):
        raise ValueError("Give gradient, velocity and rates together, and average and blend together.")
    if weights.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"Weights must be float32 or float64, not {weights.dtype}.")
    sized = [(tensor, weights.numel()) for tensor in (weights, gradient, velocity, average)]
    for tensor, size in (*sized, (rates, 3), (gradient_scale, 1), (blend, 1)):
        if tensor is None:
            continue
        if tensor.ndim > 1 or not tensor.is_contiguous() or tensor.numel() != size:
            raise ValueError(
                f"Expected a contiguous vector of {size} values, got shape {tuple(tensor.shape)}."
            )
        if (tensor.dtype, tensor.device) != (weights.dtype, weights.device):
            raise ValueError(f"Every tensor must be {weights.dtype} on {weights.device}.")
    _operator(weights, gradient, velocity, rates, gradient_scale, average, blend, nesterov)


def _reference(
    weights: Tensor,
    gradient: Tensor | None,
    velocity: Tensor | None,
    rates: Tensor | None,
    gradient_scale: Tensor | None,
    average: Tensor | None,
    blend: Tensor | None,
    nesterov: bool,
) -> None:
    if gradient is not None and velocity is not None and rates is not None:
        rate, momentum, decay = rates
        if gradient_scale is not None:
            steps = gradient_scale > 0
            gradient = torch.where(steps, gradient * gradient_scale, 0)
            rate, momentum, decay = rate * steps, torch.where(steps, momentum, 1), decay * steps
        slope = torch.addcmul(gradient, weights, decay)
        torch.addcmul(slope, velocity, momentum, out=velocity)
        weights.addcmul_(slope.addcmul_(velocity, momentum) if nesterov else velocity, -rate)
    if average is not None and blend is not None:
        average.lerp_(weights, blend)


@triton.jit
def _sgd_kernel(
    weights: tl.tensor,
    gradient: tl.tensor,
    velocity: tl.tensor,
    rates: tl.tensor,
    gradient_scale: tl.tensor,
    average: tl.tensor,
    blend: tl.tensor,
    size: tl.tensor,
    NESTEROV: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    values = tl.load(weights + at, inside)
    if gradient is not None:
        rate, momentum, decay = tl.load(rates), tl.load(rates + 1), tl.load(rates + 2)
        scale = tl.load(gradient_scale) if gradient_scale is not None else tl.full((), 1.0, tl.float32)
        slope = tl.load(gradient + at, inside) * scale + decay * values
        speed = slope + momentum * tl.load(velocity + at, inside)
        if scale > 0:
            values -= rate * (slope + momentum * speed if NESTEROV else speed)
            tl.store(velocity + at, speed, inside)
            tl.store(weights + at, values, inside)
    if average is not None:
        share = tl.load(blend)
        if share > 0:
            mean = tl.load(average + at, inside)
            tl.store(average + at, mean + share * (values - mean), inside)


def _on_triton(
    weights: Tensor,
    gradient: Tensor | None,
    velocity: Tensor | None,
    rates: Tensor | None,
    gradient_scale: Tensor | None,
    average: Tensor | None,
    blend: Tensor | None,
    nesterov: bool,
) -> None:
    size = weights.numel()
    tensors = (weights, gradient, velocity, rates, gradient_scale, average, blend)
    launch(_sgd_kernel, (triton.cdiv(size, _BLOCK),), *tensors, size, NESTEROV=nesterov, BLOCK=_BLOCK)


def _exercised(weights: Tensor, *others: Any) -> list[Any]:
    ramp = torch.arange(weights.numel(), device=weights.device).view_as(weights)
    rates = torch.linspace(0.3, 0.7, 3, device=weights.device)
    stand_ins = ramp.sin(), ramp.cos(), rates, rates[:1] + 1, (ramp / 3).sin(), rates[:1] / 2
    given = (None if real is None else stand_in for real, stand_in in zip(others, stand_ins, strict=False))
    return [(ramp / 7).cos(), *given, others[-1]]


_operator = Operator(
    "sgd_average",
    reference=_reference,
    triton=_on_triton,
    fake=lambda *_: None,
    mutates=("weights", "velocity", "average"),
    exercised=_exercised,
    accepts=lambda weights, *_: weights.dtype == torch.float32,
)
