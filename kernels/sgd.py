"""SGD and gated weight averaging, in one pass over flat buffers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import in_pieces
from fastcore_at.kernels.operator import Operator
from fastcore_at.kernels.proof import noise_like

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
    stepping_together = (gradient is None) == (velocity is None) == (rates is None)
    if not stepping_together or (average is None) != (blend is None):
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
    if not torch.compiler.is_compiling():
        # torch.library does not, and a backward pass that had saved the old values would use the new.
        changed = (average,) if gradient is None else (weights, velocity, average)
        torch.autograd.graph.increment_version([tensor for tensor in changed if tensor is not None])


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
    if rates is not None:
        rate, momentum, decay = rates.unbind()
        if gradient_scale is not None:
            steps = gradient_scale > 0
            rate, momentum, decay = rate * steps, torch.where(steps, momentum, 1), decay * steps
    for values, slope, speed, mean in in_pieces(weights, gradient, velocity, average):
        if slope is not None:
            if gradient_scale is not None:
                slope = _either(steps, slope * gradient_scale, torch.zeros_like(rate))
            slope = torch.addcmul(slope, values, decay)
            torch.addcmul(slope, speed, momentum, out=speed)
            values.addcmul_(slope.addcmul_(speed, momentum) if nesterov else speed, rate, value=-1)
        if blend is not None:
            # A closed gate must keep out weights that are not finite, and 0 times those is NaN.
            is_open = blend > 0
            mean.lerp_(_either(is_open, values, mean), _either(is_open, blend, torch.zeros_like(blend)))


def _either(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`torch.where` on one condition. Only the CPU can look without waiting, and so spare the pass."""
    if condition.is_cpu:
        return chosen if condition else otherwise
    return torch.where(condition, chosen, otherwise)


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


def _exercised(*args: Any) -> list[Any]:
    """Positive values and small rates. Nothing cancels, so even a single weight has a fair scale."""
    *tensors, nesterov = args
    given: list[Any] = [t if t is None else noise_like(t, seed).sigmoid_() for seed, t in enumerate(tensors)]
    weights, _, _, rates, *_ = given
    weights.add_(4)
    if rates is not None:
        rates.div_(4)
    return [*given, nesterov]


_operator = Operator(
    "sgd_average",
    reference=_reference,
    triton=_on_triton,
    fake=lambda *_: None,
    mutates=("weights", "velocity", "average"),
    exercised=_exercised,
    accepts=lambda weights, *_: weights.dtype == torch.float32,
)
