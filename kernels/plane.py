"""The shortest move onto a plane that stays inside [0, 1]: FAB's projection, without its sort.

Every element moves the way that brings the plane nearer, by `reach` in Linf and by `reach` times its slope in
L2, until it meets a face of the box. The height that this covers is concave and piecewise linear in `reach`.
So Newton's method from 0 climbs to the root without passing it, and ends on it exactly, in a few sweeps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import as_images, check_norm, laid_out_as, sample_size, walkable
from fastcore_at.kernels.operator import Operator
from fastcore_at.kernels.perturb import Norm, at_most, finite_slope

_TINY = tl.constexpr(1e-30)
# Each sweep divides the height that is left, times the rate of covering it, by at least 4.
_MOST_SWEEPS = tl.constexpr(48)


def plane_step(point: Tensor, gradient: Tensor, height: Tensor, norm: Norm = "linf") -> Tensor:
    """For each sample, the shortest `move` with `height + <gradient, move> = 0` and `point + move` in [0, 1].

    If there is none, the move that comes nearest. Slopes and heights that are not finite count as 0.
    """
    check_norm(norm)
    point = as_images(point)
    if (height.shape, height.device) != (point.shape[:1], point.device):
        raise ValueError(f"height needs {len(point)} values, on {point.device}.")
    height = height.detach().to(point.dtype).contiguous()
    return _operator(point, laid_out_as(point, gradient), height, norm == "l2")


def _rows(images: Tensor) -> Tensor:
    """Dense samples as rows, in the order of their memory."""
    return images.as_strided((len(images), sample_size(images)), (sample_size(images), 1))


def _reference(point: Tensor, gradient: Tensor, height: Tensor, l2: bool) -> Tensor:
    slope, height = _rows(gradient).to(point.dtype).nan_to_num(0, 0, 0), height.nan_to_num(0, 0, 0)[:, None]
    weight = slope.abs()
    peak = weight.amax(1, keepdim=True).clamp_min(_TINY.value)
    direction = slope.sign_().mul_(-height.sign())
    room = direction.clamp_min(0).addcmul_(direction, _rows(point), value=-1)
    weight /= peak
    pace = weight if l2 else weight.sign()
    rates, goal, reach = weight * pace, height.abs() / peak, torch.zeros_like(height)
    free = torch.empty_like(room)
    for _ in range(_MOST_SWEEPS.value):
        # 1 where the element has not met the box, and 0 where it has.
        torch.addcmul(room, pace, reach, value=-1, out=free).sign_().clamp_min_(0)
        rate = (rates * free).sum(1, keepdim=True)
        spent = free.neg_().add_(1).mul_(room).mul_(weight).sum(1, keepdim=True)
        further = torch.where(rate > _TINY.value, (goal - spent) / rate, 0).clamp_max(1 / _TINY.value)
        # Only the CPU can look without waiting.
        if point.is_cpu and not (further > reach).any():
            break
        reach = torch.fmax(reach, further)
    out = torch.empty_like(point)
    torch.mul(torch.minimum(pace * reach, room), direction, out=_rows(out))
    return out


@triton.jit
def _elements(
    point: tl.tensor,
    gradient: tl.tensor,
    inside: tl.tensor,
    side: tl.tensor,
    unit: tl.tensor,
    L2: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each element's weight, pace and room, and whether it moves up."""
    slope = finite_slope(gradient, inside)
    value, weight, rising = tl.load(point, inside, 0.0), tl.abs(slope) * unit, slope * side < 0
    pace = weight if L2 else tl.where(weight > 0, 1.0, 0.0)
    return weight, pace, tl.where(rising, 1.0 - value, value), rising


@triton.jit
def _plane_kernel(
    point: tl.tensor,
    gradient: tl.tensor,
    heights: tl.tensor,
    out: tl.tensor,
    row_size: tl.tensor,
    L2: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # One program a sample. Its later sweeps find a small sample still in the cache.
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    at = row * row_size + lanes
    height = tl.load(heights + row)
    height = tl.where(tl.abs(height) < float("inf"), height, 0.0)
    peaks = tl.full((BLOCK,), _TINY, tl.float32)
    for start in range(0, row_size, BLOCK):
        peaks = tl.maximum(peaks, tl.abs(finite_slope(gradient + at + start, start + lanes < row_size)))
    unit, side = 1.0 / tl.max(peaks), tl.where(height > 0, 1.0, -1.0)
    goal = tl.abs(height) * unit

    reach, sweeps = tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    while sweeps < _MOST_SWEEPS:
        rates, spent = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, row_size, BLOCK):
            inside = start + lanes < row_size
            weight, pace, room, _rising = _elements(
                point + at + start, gradient + at + start, inside, side, unit, L2
            )
            free = room > pace * reach
            rates += tl.where(free, weight * pace, 0.0)
            spent += tl.where(free, 0.0, weight * room)
        rate = tl.sum(rates)
        further = at_most((goal - tl.sum(spent)) / tl.where(rate > _TINY, rate, 1.0), 1.0 / _TINY)
        climbing = (rate > _TINY) & (further > reach)
        reach = tl.where(climbing, further, reach)
        sweeps = tl.where(climbing, sweeps + 1, _MOST_SWEEPS)

    for start in range(0, row_size, BLOCK):
        inside = start + lanes < row_size
        _weight, pace, room, rising = _elements(
            point + at + start, gradient + at + start, inside, side, unit, L2
        )
        move = at_most(pace * reach, room)
        tl.store(out + at + start, tl.where(rising, move, -move), inside)


def _on_triton(point: Tensor, gradient: Tensor, height: Tensor, l2: bool) -> Tensor:
    out, size = torch.empty_like(point), sample_size(point)
    block = min(triton.next_power_of_2(size), 1024 if size <= 2**14 else 4096)
    options = {"L2": l2, "BLOCK": block, "num_warps": max(block // 256, 1)}
    launch(_plane_kernel, (len(point),), point, gradient, height, out, size, **options)
    return out


def _exercised(
    point: Tensor, gradient: Tensor, height: Tensor, l2: bool
) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Planes that take several sweeps. One at the very edge of reach would magnify any rounding."""
    shares = torch.linspace(-0.1, 0.1, len(point), dtype=point.dtype, device=point.device)
    return point, gradient, _rows(gradient).float().nan_to_num(0, 0, 0).abs().sum(1) * shares, l2


_operator = Operator(
    "plane_step",
    reference=_reference,
    triton=_on_triton,
    fake=lambda point, *_: torch.empty_like(point),
    accepts=lambda point, gradient, *_: point.numel() > 0 and walkable(point, gradient),
    exercised=_exercised,
)
