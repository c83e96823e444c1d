"""Random starting points for attacks: noise is drawn, scaled, added and clipped in one pass."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import as_images, is_dense
from fastcore_at.kernels.operator import Operator
from fastcore_at.kernels.perturb import SMALL_AMOUNT, clip
from fastcore_at.kernels.philox import checked_key, repays_numba, words, words_reference

_TURN = tl.constexpr(2 * math.pi)
_GROUPS = 256
# These and a half are exact in fp32, so a draw is never 0 or 1.
_BITS = 23


def bernoulli_init(
    x: Tensor, scale: float, key: Tensor | None = None, stream: int = 0, box: bool = True
) -> Tensor:
    """`x` plus or minus `scale`, at even odds for each element, clipped to [0, 1]."""
    return random_start("bernoulli", x, scale, key, stream, box)


def uniform_init(
    x: Tensor, scale: float, key: Tensor | None = None, stream: int = 0, box: bool = True
) -> Tensor:
    """`x` plus noise from U(-scale, scale), clipped to [0, 1]."""
    return random_start("uniform", x, scale, key, stream, box)


def normal_init(
    x: Tensor, scale: float, key: Tensor | None = None, stream: int = 0, box: bool = True
) -> Tensor:
    """`x` plus noise from N(0, scale ** 2), clipped to [0, 1]."""
    return random_start("normal", x, scale, key, stream, box)


def random_start(kind: str, x: Tensor, scale: float, key: Tensor | None, stream: int, box: bool) -> Tensor:
    """Noise follows memory order: it depends on the key, the stream and the memory format of `x`."""
    if kind not in ("bernoulli", "uniform", "normal"):
        raise ValueError(f"Unknown noise {kind!r}. Use bernoulli, uniform or normal.")
    return _operator(as_images(x), checked_key(key, x.device), stream, kind, float(scale), box)


def _reference(x: Tensor, key: Tensor, stream: int, kind: str, scale: float, box: bool) -> Tensor:
    drawn = words_reference(key, stream, triton.cdiv(x.numel(), 4)).bitwise_right_shift_(32 - _BITS)
    return _add_noise(x, drawn.to(x.dtype), kind, scale, box)


def _on_host(x: Tensor, key: Tensor, stream: int, kind: str, scale: float, box: bool) -> Tensor:
    from fastcore_at.kernels.host import draw

    drawn = x.new_empty(triton.cdiv(x.numel(), 4), 4)
    draw(*key.tolist(), stream, 32 - _BITS, drawn.numpy())
    return _add_noise(x, drawn, kind, scale, box)


def _add_noise(x: Tensor, drawn: Tensor, kind: str, scale: float, box: bool) -> Tensor:
    """`drawn` holds whole numbers of `_BITS` bits, and is used up. Each stands for the middle of its step."""
    middle = 2 ** (_BITS - 1) - 0.5
    if kind == "normal":
        first, second = drawn.view(-1, 2).T
        radius = first.add(0.5).mul_(2**-_BITS).log_().mul_(-2).sqrt_()
        angle = second.sub(middle).mul_(_TURN.value * 2**-_BITS)
        torch.mul(radius, angle.cos(), out=first)
        torch.mul(radius, angle.sin_(), out=second)
    elif kind == "uniform":
        drawn.sub_(middle).mul_(2 ** (1 - _BITS))
    else:
        drawn.sub_(middle).sign_()
    out = torch.empty_like(x)
    torch.add(x, drawn.as_strided(out.shape, out.stride()), alpha=scale, out=out)
    return out.clamp_(0, 1) if box else out


@triton.jit
def _unit(word: tl.tensor) -> tl.tensor:
    return ((word >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def _sine(angle: tl.tensor) -> tl.tensor:
    # A Taylor series, good to fp32 within a quarter turn. tl.sin's range reduction needs local memory.
    series = tl.full(angle.shape, 1.0, tl.float32)
    for term in tl.static_range(6):
        series = 1.0 - series * (angle * angle) * (1.0 / ((12 - 2 * term) * (13 - 2 * term)))
    return angle * series


@triton.jit
def _gaussian_pair(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    radius, half_angle = tl.sqrt(-2.0 * tl.log(first)), (second - 0.5) * (_TURN / 2)
    sine, cosine = _sine(half_angle), -_sine(tl.abs(half_angle) - _TURN / 4)
    return radius * (cosine * cosine - sine * sine), radius * 2.0 * sine * cosine


@triton.jit(do_not_specialize=["stream"])
def _start_kernel(
    x: tl.tensor,
    out: tl.tensor,
    key: tl.tensor,
    stream: tl.tensor,
    scale: tl.tensor,
    size: tl.tensor,
    KIND: tl.constexpr,
    BOX: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    # One counter serves four neighbouring elements, which one thread loads as a vector.
    counters = (tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS))[:, None]
    lane = tl.arange(0, 4)[None, :]
    at = counters * 4 + lane
    clean = tl.load(x + at, at < size)
    w0, w1, w2, w3 = words(key, stream, counters)
    u0, u1, u2, u3 = _unit(w0), _unit(w1), _unit(w2), _unit(w3)
    if KIND == "normal":
        u0, u1 = _gaussian_pair(u0, u1)
        u2, u3 = _gaussian_pair(u2, u3)
    noise = tl.where(lane < 2, tl.where(lane == 0, u0, u1), tl.where(lane == 2, u2, u3))
    if KIND == "uniform":
        noise = 2.0 * noise - 1.0
    if KIND == "bernoulli":
        noise = tl.where(noise > 0.5, 1.0, -1.0)
    moved = clean + scale * noise
    tl.store(out + at, clip(moved, 0.0, 1.0) if BOX else moved, at < size)


def _on_triton(x: Tensor, key: Tensor, stream: int, kind: str, scale: float, box: bool) -> Tensor:
    out = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), 4 * _GROUPS),)
    launch(_start_kernel, grid, x, out, key, stream, scale, x.numel(), KIND=kind, BOX=box, GROUPS=_GROUPS)
    return out


_operator = Operator(
    "random_start",
    reference=_reference,
    triton=_on_triton,
    fake=lambda x, *_: torch.empty_like(x),
    accepts=lambda x, *_: is_dense(x),
    exercised=lambda *args: (*args[:4], args[4] or SMALL_AMOUNT, args[5]),
    host=lambda x, *_: _on_host if repays_numba(x.numel()) else None,
)
