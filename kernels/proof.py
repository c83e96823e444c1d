"""The check that a kernel must pass before it is trusted with a shape and device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore_at.kernels.fallback import FastPathError
from fastcore_at.kernels.launch import INTERPRETING

# The interpreter runs programs in order, so repeats cannot show a race there.
REPEATS = 1 if INTERPRETING else 16


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turn TF32 and autocast off, so that fp32 means fp32."""
    switches = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def prove(
    fast: Callable[..., Any], stock: Callable[..., Any], args: Sequence[Any], mutated: Sequence[int] = ()
) -> None:
    """Raise FastPathError unless `fast` repeats itself and errs at most twice as much as `stock`.

    Errors are taken against `stock` at the next higher precision. `args` are left unchanged.
    """
    ours = _results(fast, args, mutated)
    for _ in range(REPEATS):
        if not all(map(_identical, ours, _results(fast, args, mutated))):
            raise FastPathError("it gave different results for the same input")
    theirs = _results(stock, args, mutated)
    with full_precision():
        exact = _results(stock, _widened(args), mutated)
    for position, results in enumerate(zip(ours, theirs, exact, strict=True)):
        _compare(position, *results)


def _results(function: Callable[..., Any], args: Sequence[Any], mutated: Sequence[int]) -> list[Tensor]:
    args = [arg.clone() if i in mutated and arg is not None else arg for i, arg in enumerate(args)]
    returned = function(*args)
    outputs = returned if isinstance(returned, tuple | list) else [returned]
    return [tensor for tensor in (*outputs, *(args[i] for i in mutated)) if tensor is not None]


def _widened(args: Sequence[Any]) -> list[Any]:
    floats = [isinstance(arg, Tensor) and arg.is_floating_point() for arg in args]
    narrow = any(is_float and arg.element_size() < 4 for arg, is_float in zip(args, floats, strict=True))
    dtype = torch.float32 if narrow else torch.float64
    return [arg.to(dtype) if is_float else arg for arg, is_float in zip(args, floats, strict=True)]


def _identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (first, second)))


def _compare(position: int, ours: Tensor, theirs: Tensor, exact: Tensor) -> None:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise FastPathError(f"result {position} has another shape or type than PyTorch's")
    if not ours.is_floating_point():
        if not torch.equal(ours, theirs):
            raise FastPathError(f"result {position} differs from PyTorch's")
        return
    # One rounding of a 16-bit result, or a sum's worth of fp32 roundings.
    rounding = max(torch.finfo(ours.dtype).eps / 2, 64 * torch.finfo(torch.float32).eps)
    wide = torch.promote_types(exact.dtype if exact.element_size() >= 4 else torch.float32, torch.float32)
    ours, theirs, exact = ours.to(wide), theirs.to(wide), exact.to(wide)
    # fp16 gradients overflow by design until the loss scale has settled.
    finite = theirs.isfinite() & exact.isfinite()
    our_error, their_error, size = (
        float(torch.where(finite, values, 0).norm()) for values in (ours - exact, theirs - exact, exact)
    )
    if not our_error <= 2 * their_error + rounding * size:
        raise FastPathError(f"result {position} errs by {our_error:.3g}, and PyTorch's by {their_error:.3g}")
