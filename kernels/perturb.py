"""Attack steps, fused with the projection onto the eps ball and the [0, 1] box."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import as_images, laid_out_alike, laid_out_as, sample_size
from fastcore_at.kernels.operator import Operator

Norm = Literal["linf", "l2"]
Amount = float | Tensor
"""One number for the batch, or a tensor on the images' device with one value or one for each sample."""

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
    if norm not in _OPERATORS:
        raise ValueError(f"Unknown norm {norm!r}. Use linf or l2.")
    if not isinstance(eps, Tensor) and not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}.")
    x = as_images(x)
    point = laid_out_as(x, as_images(point)).to(x.dtype)
    gradient = None if gradient is None else laid_out_as(x, gradient)
    return _OPERATORS[norm](point, gradient, x, *_split(step, x), *_split(eps, x), box)


def _split(amount: Amount, x: Tensor) -> tuple[float, Tensor | None]:
    if not isinstance(amount, Tensor):
        return float(amount), None
    if amount.numel() not in (1, len(x)) or amount.device != x.device:
        raise ValueError(f"eps and step tensors need 1 or {len(x)} values, on {x.device}.")
    return 0.0, amount.detach().to(x.dtype).reshape(-1).expand(len(x))


def _broadcast(number: float, per_sample: Tensor | None, x: Tensor) -> Amount:
    return number if per_sample is None else per_sample.view(-1, *[1] * (x.ndim - 1))


def _boxed(point: Tensor, x: Tensor, box: bool) -> Tensor:
    out = torch.empty_like(x)
    return torch.clamp(point, 0, 1, out=out) if box else out.copy_(point)


def _linf_reference(
    point: Tensor,
    gradient: Tensor | None,
    x: Tensor,
    step: float,
    steps: Tensor | None,
    eps: float,
    epsilons: Tensor | None,
    box: bool,
) -> Tensor:
    if gradient is not None:
        point = gradient.sign().to(x.dtype).mul_(_broadcast(step, steps, x)).add_(point)
    radius = _broadcast(eps, epsilons, x)
    return _boxed(point.clamp(x - radius, x + radius), x, box)


def _l2_reference(
    point: Tensor,
    gradient: Tensor | None,
    x: Tensor,
    step: float,
    steps: Tensor | None,
    eps: float,
    epsilons: Tensor | None,
    box: bool,
) -> Tensor:
    axes = tuple(range(1, x.ndim))
    delta = point - x
    if gradient is not None:
        # A confident model's gradient is so small that its squares would underflow.
        gradient = gradient.to(x.dtype).nan_to_num(0, 0, 0)
        unit = gradient / gradient.abs().amax(axes, keepdim=True).clamp_min(_TINY.value)
        length = torch.linalg.vector_norm(unit, dim=axes, keepdim=True).clamp_min(_TINY.value)
        delta = delta + unit * (_broadcast(step, steps, x) / length)
    length = torch.linalg.vector_norm(delta, dim=axes, keepdim=True).clamp_min(_TINY.value)
    return _boxed(x + delta * (_broadcast(eps, epsilons, x) / length).clamp_max(1), x, box)


@triton.jit
def clip(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    raised = tl.maximum(values, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(raised, high, propagate_nan=tl.PropagateNan.ALL)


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
        shrink = tl.minimum(eps / tl.maximum(tl.sqrt(tl.sum(squares)), _TINY), 1.0)


def _amounts(number: float, per_sample: Tensor | None) -> tuple[float, Tensor | None, int]:
    return number, per_sample, 0 if per_sample is None else per_sample.stride(0)


def _operator(norm: Norm) -> Operator[..., Tensor]:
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
        reference=_linf_reference if norm == "linf" else _l2_reference,
        triton=on_triton,
        fake=lambda point, gradient, x, *_: torch.empty_like(x),
        accepts=lambda point, gradient, x, *_: x.numel() > 0 and laid_out_alike(x, point, gradient),
    )


_OPERATORS = {"linf": _operator("linf"), "l2": _operator("l2")}
