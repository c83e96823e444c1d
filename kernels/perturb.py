"""Attack steps, fused with the projection onto the eps ball and the [0, 1] box."""

from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import (
    as_images,
    check_norm,
    in_pieces,
    laid_out_as,
    per_sample,
    sample_size,
    walkable,
)
from fastcore_at.kernels.operator import Operator

Norm = Literal["linf", "l2"]
Amount = float | Tensor
"""One number for the batch, or a tensor on the images' device with one value or one for each sample."""

SMALL_AMOUNT = 0.01
"""Stands in for a distance of 0 in a proof."""
_TINY = tl.constexpr(1e-30)


def sign_step(
    point: Tensor, gradient: Tensor, x: Tensor, step: Amount, eps: Amount, box: bool = True
) -> Tensor:
    """`point + step * sign(gradient)`, clipped to the Linf ball of radius `eps` round `x`, then to [0, 1]."""
    return _move("linf", point, gradient, x, step, eps, box)


def l2_step(
    point: Tensor, gradient: Tensor, x: Tensor, step: Amount, eps: Amount, box: bool = True
) -> Tensor:
    """A step of L2 length `step` along `gradient`, shrunk into the L2 ball round `x`, clipped to [0, 1]."""
    return _move("l2", point, gradient, x, step, eps, box)


def project(point: Tensor, x: Tensor, eps: Amount, norm: Norm = "linf", box: bool = True) -> Tensor:
    """The nearest point to `point` in the ball of radius `eps` round `x`, clipped to [0, 1]."""
    return _move(norm, point, None, x, 0.0, eps, box)


def _move(
    norm: str, point: Tensor, gradient: Tensor | None, x: Tensor, step: Amount, eps: Amount, box: bool
) -> Tensor:
    check_norm(norm)
    if not isinstance(eps, Tensor) and not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}.")
    x = as_images(x)
    point = laid_out_as(x, point if point.dtype == x.dtype else as_images(point).to(x.dtype))
    gradient = None if gradient is None else laid_out_as(x, gradient)
    return _OPERATORS[norm](point, gradient, x, *_split(step, x), *_split(eps, x), box)


def _split(amount: Amount, x: Tensor) -> tuple[float, Tensor | None]:
    if not isinstance(amount, Tensor):
        return float(amount), None
    count = x.shape[0]
    if amount.numel() not in (1, count) or amount.device != x.device:
        raise ValueError(f"eps and step tensors need 1 or {count} values, on {x.device}.")
    return 0.0, amount.detach().to(x.dtype).reshape(-1).expand(count)


def _move_in_linf(
    out: Tensor, point: Tensor, gradient: Tensor | None, x: Tensor, step: Amount, eps: Amount
) -> None:
    if gradient is not None:
        signs = torch.sign(gradient, out=out) if gradient.dtype == x.dtype else gradient.sign().to(x.dtype)
        if isinstance(step, Tensor):
            point = torch.addcmul(point, signs, step, out=out)
        else:
            point = torch.add(point, signs, alpha=step, out=out)
    torch.clamp(point, x - eps, x + eps, out=out)


def _move_in_l2(
    out: Tensor, point: Tensor, gradient: Tensor | None, x: Tensor, step: Amount, eps: Amount
) -> None:
    axes = tuple(range(1, x.ndim))

    def length(values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values, dim=axes, keepdim=True).clamp_min_(_TINY.value)

    if gradient is not None:
        # A confident model's gradient is so small that its squares would underflow.
        unit = gradient.to(x.dtype).nan_to_num(0, 0, 0)
        unit /= torch.abs(unit, out=out).amax(axes, keepdim=True).clamp_min_(_TINY.value)
        unit *= step / length(unit)
    delta = torch.sub(point, x, out=out)
    if gradient is not None:
        delta += unit
    delta.mul_((eps / length(delta)).clamp_max_(1)).add_(x)


# By default Triton's maximum and minimum drop a NaN, where PyTorch's keep it.
@triton.jit
def at_least(values: tl.tensor, low: tl.tensor) -> tl.tensor:
    return tl.maximum(values, low, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_most(values: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(values, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clip(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return at_most(at_least(values, low), high)


@triton.jit
def _linf_kernel(
    point: tl.tensor,
    gradient: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    steps_stride: tl.tensor,
    eps: tl.tensor,
    epsilons: tl.tensor,
    epsilons_stride: tl.tensor,
    row_size: tl.tensor,
    blocks_per_row: tl.tensor,
    BOX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    columns = (tl.program_id(0) % blocks_per_row).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at, inside = row * row_size + columns, columns < row_size
    if steps is not None:
        step = tl.load(steps + row * steps_stride)
    if epsilons is not None:
        eps = tl.load(epsilons + row * epsilons_stride)
    moved = tl.load(point + at, inside)
    centre = tl.load(x + at, inside)
    if gradient is not None:
        slope = tl.load(gradient + at, inside).to(tl.float32)
        moved += tl.where(slope > 0, step, tl.where(slope < 0, -step, 0.0))
    moved = clip(moved, centre - eps, centre + eps)
    tl.store(out + at, clip(moved, 0.0, 1.0) if BOX else moved, inside)


@triton.jit
def finite_slope(gradient: tl.tensor, inside: tl.tensor) -> tl.tensor:
    slope = tl.load(gradient, inside, 0.0).to(tl.float32)
    return tl.where(tl.abs(slope) < float("inf"), slope, 0.0)


@triton.jit
def _l2_kernel(
    point: tl.tensor,
    gradient: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    steps_stride: tl.tensor,
    eps: tl.tensor,
    epsilons: tl.tensor,
    epsilons_stride: tl.tensor,
    row_size: tl.tensor,
    BOX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # One program a sample. Its later sweeps find a small sample still in the cache.
    row = tl.program_id(0).to(tl.int64)
    at = row * row_size + tl.arange(0, BLOCK)
    if steps is not None:
        step = tl.load(steps + row * steps_stride)
    if epsilons is not None:
        eps = tl.load(epsilons + row * epsilons_stride)

    if gradient is not None:
        # Sum the squares relative to the largest value so far, so that they do not underflow.
        peak, energy = tl.full((), _TINY, tl.float32), tl.zeros((), tl.float32)
        for start in range(0, row_size, BLOCK):
            slope = finite_slope(gradient + at + start, start + tl.arange(0, BLOCK) < row_size)
            new_peak = tl.maximum(peak, tl.max(tl.abs(slope)))
            unit, rescale = slope / new_peak, peak / new_peak
            peak, energy = new_peak, energy * rescale * rescale + tl.sum(unit * unit)
        stride = step / tl.maximum(tl.sqrt(energy), _TINY)

    squares = tl.zeros((BLOCK,), tl.float32)
    shrink = tl.full((), 1.0, tl.float32)
    for storing in tl.static_range(2):
        for start in range(0, row_size, BLOCK):
            inside = start + tl.arange(0, BLOCK) < row_size
            centre = tl.load(x + at + start, inside, 0.0)
            delta = tl.load(point + at + start, inside, 0.0) - centre
            if gradient is not None:
                delta += finite_slope(gradient + at + start, inside) / peak * stride
            if storing:
                moved = centre + delta * shrink
                tl.store(out + at + start, clip(moved, 0.0, 1.0) if BOX else moved, inside)
            else:
                squares += delta * delta
        shrink = at_most(eps / at_least(tl.sqrt(tl.sum(squares)), _TINY), 1.0)


def _amounts(number: float, values: Tensor | None) -> tuple[float, Tensor | None, int]:
    return number, values, 0 if values is None else values.stride(0)


def _exercised(*args: Any) -> list[Any]:
    """A step or an eps of 0, as at the start of a ramp, would pass a body that never moves."""

    def telling(number: float, values: Tensor | None) -> tuple[float, Tensor | None]:
        if values is not None and not values.any():
            values = values.new_empty_strided(values.shape, values.stride()).fill_(SMALL_AMOUNT)
        return number or SMALL_AMOUNT, values

    return [*args[:3], *telling(*args[3:5]), *telling(*args[5:7]), args[7]]


def _operator(norm: Norm) -> Operator[..., Tensor]:
    move = _move_in_linf if norm == "linf" else _move_in_l2

    def reference(
        point: Tensor,
        gradient: Tensor | None,
        x: Tensor,
        step: float,
        steps: Tensor | None,
        eps: float,
        epsilons: Tensor | None,
        box: bool,
    ) -> Tensor:
        out = torch.empty_like(x)
        amounts = (
            step if steps is None else per_sample(steps, x),
            eps if epsilons is None else per_sample(epsilons, x),
        )
        for piece in in_pieces(out, point, gradient, x, *amounts):
            move(*piece)
            if box:
                piece[0].clamp_(0, 1)
        return out

    def on_triton(
        point: Tensor,
        gradient: Tensor | None,
        x: Tensor,
        step: float,
        steps: Tensor | None,
        eps: float,
        epsilons: Tensor | None,
        box: bool,
    ) -> Tensor:
        out = torch.empty_like(x)
        shared = (point, gradient, x, out, *_amounts(step, steps), *_amounts(eps, epsilons))
        rows, size = len(x), sample_size(x)
        if norm == "l2":
            block = min(triton.next_power_of_2(size), 4096)
            launch(_l2_kernel, (rows,), *shared, size, BOX=box, BLOCK=block, num_warps=max(block // 256, 1))
            return out
        if steps is None and epsilons is None:
            rows, size = 1, x.numel()
        blocks = triton.cdiv(size, 1024)
        launch(_linf_kernel, (rows * blocks,), *shared, size, blocks, BOX=box, BLOCK=1024)
        return out

    return Operator(
        f"{norm}_step",
        reference=reference,
        triton=on_triton,
        fake=lambda point, gradient, x, *_: torch.empty_like(x),
        accepts=lambda point, gradient, x, *_: x.numel() > 0 and walkable(x, point, gradient),
        exercised=_exercised,
    )


_OPERATORS = {"linf": _operator("linf"), "l2": _operator("l2")}
