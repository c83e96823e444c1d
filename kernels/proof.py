"""The check that a kernel must pass before it is trusted with a shape and device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore_at.kernels.fallback import FastPathError
from fastcore_at.kernels.launch import tensors_in

_REPEATS = 16


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turn TF32, bf16 products and autocast off, so that fp32 means fp32.

    PyTorch has a newer and an older set of switches. Setting an older one overwrites newer ones, and reading
    it raises while they disagree.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    newer = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)

    def set_newer() -> None:
        for switch in newer:
            switch.fp32_precision = "ieee"

    with contextlib.ExitStack() as stack:
        for switch in newer:
            stack.callback(_restore_precision, switch, switch.fp32_precision)
        set_newer()
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        try:
            cudnn_allowed = cudnn.allow_tf32
        except RuntimeError:
            cudnn_allowed = True
        stack.callback(setattr, cudnn, "allow_tf32", cudnn_allowed)
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        set_newer()
        with without_autocast():
            yield


def _restore_precision(switch: Any, precision: str) -> None:
    """A switch at "none" follows its parent, and reads as the parent's value."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


@contextlib.contextmanager
def cudnn_switch(name: str, value: bool) -> Iterator[None]:
    """Set one of `torch.backends.cudnn`'s switches for the block. Its own `flags` resets all the others."""
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)


def prove(
    fast: Callable[..., Any],
    stock: Callable[..., Any],
    args: Sequence[Any],
    mutated: Sequence[int] = (),
    *,
    packs_bits: bool = False,
    widens: bool = True,
    judged: Callable[[list[Tensor]], list[Tensor]] = list,
) -> None:
    """Raise FastPathError unless `fast` repeats itself and errs at most twice as much as `stock`.

    Errors are taken against `stock`, at the next higher precision if `widens`. `args` are left unchanged.
    With `packs_bits`, uint8 results are signs of rounded values, so a few of their bits may differ.
    `judged` may regroup the results (returned, then mutated), to give one that lies near zero a scale.
    """
    ours = _results(fast, args, mutated)
    # Only a GPU runs programs side by side, where repeats can show a race.
    repeats = _REPEATS if next(tensors_in(args)).is_cuda else 1
    changes = [
        (_bytes(first) != _bytes(again)).any()
        for _ in range(repeats)
        for first, again in zip(ours, _results(fast, args, mutated), strict=True)
    ]
    if changes and torch.stack(changes).any():
        raise FastPathError("it gave different results for the same input")
    theirs = _results(stock, args, mutated)
    with full_precision(), cudnn_switch("benchmark", False):
        exact = _results(stock, _widened(args), mutated) if widens else theirs
    # One sum's worth of fp32 roundings. FP8 tensor cores keep fewer bits of their sums.
    summing = 2.0**-5 if _float_bytes(args) == 1 else 64 * torch.finfo(torch.float32).eps
    for position, results in enumerate(zip(*map(judged, (ours, theirs, exact)), strict=True)):
        if (results[0].shape, results[0].dtype) != (results[1].shape, results[1].dtype):
            raise FastPathError(f"result {position} has another shape or type than PyTorch's")
        if results[0].is_floating_point():
            _compare_floats(position, summing, *results)
        elif packs_bits and results[0].dtype == torch.uint8:
            _compare_bits(position, summing, *results)
        elif not torch.equal(results[0], results[1]):
            raise FastPathError(f"result {position} differs from PyTorch's")


def with_copies(args: Sequence[Any], mutated: Sequence[int]) -> list[Any]:
    return [_twin(arg).copy_(arg) if i in mutated and arg is not None else arg for i, arg in enumerate(args)]


def noise_like(tensor: Tensor, seed: int, scale: float = 1.0) -> Tensor:
    """Normal noise to stand in for `tensor` in a proof. PyTorch's own generator does not advance."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device=tensor.device)
    return _twin(tensor).copy_(noise.mul_(scale))


def _twin(tensor: Tensor) -> Tensor:
    """Room for `tensor`'s values, aligned as it is: Triton builds another kernel for a misaligned address."""
    offset, strides = tensor.data_ptr() % 16 // tensor.itemsize, torch.empty_like(tensor).stride()
    return tensor.new_empty(offset + tensor.numel()).as_strided(tensor.shape, strides, offset)


def _results(function: Callable[..., Any], args: Sequence[Any], mutated: Sequence[int]) -> list[Tensor]:
    args = with_copies(args, mutated)
    return list(tensors_in([function(*args), *(args[i] for i in mutated)]))


def _float_bytes(args: Sequence[Any]) -> int:
    """The size of the narrowest floating-point input."""
    return min((tensor.itemsize for tensor in tensors_in(args) if tensor.is_floating_point()), default=4)


def _widened(args: Sequence[Any]) -> list[Any]:
    dtype = torch.float32 if _float_bytes(args) < 4 else torch.float64

    def widen(arg: Any) -> Any:
        if isinstance(arg, list):
            return list(map(widen, arg))
        if isinstance(arg, torch.dtype) and arg.is_floating_point:
            return dtype
        return arg.to(dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else arg

    return list(map(widen, args))


def _bytes(tensor: Tensor) -> Tensor:
    # A single value counts as contiguous at any stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _compare_bits(position: int, summing: float, ours: Tensor, theirs: Tensor, exact: Tensor) -> None:
    our_error, their_error = (int((result != exact).count_nonzero()) for result in (ours, theirs))
    if our_error > 2 * their_error + 4 + ours.numel() * max(2.0**-12, 4 * summing):
        raise FastPathError(f"result {position} has {our_error} wrong bytes, and PyTorch's {their_error}")


def _compare_floats(position: int, summing: float, ours: Tensor, theirs: Tensor, exact: Tensor) -> None:
    # PyTorch's own error already holds an FP8 rounding. One more would let an error of a tenth through.
    rounding = max(torch.finfo(ours.dtype).eps / 2 * (ours.element_size() > 1), summing)
    wide = torch.float64 if exact.dtype == torch.float64 else torch.float32
    # fp16 gradients overflow by design until the loss scale has settled. At the edge, a rounding decides.
    edge = 0.99 * torch.finfo(torch.float16).max if ours.dtype == torch.float16 else torch.inf
    ours, theirs, exact = ours.to(wide), theirs.to(wide), exact.to(wide)
    finite = theirs.isfinite() & (exact.abs() < edge)
    norms = [torch.where(finite, values, 0).norm() for values in (ours - exact, theirs - exact, exact)]
    our_error, their_error, size = torch.stack(norms).tolist()
    if not our_error <= 2 * their_error + rounding * size:
        raise FastPathError(f"result {position} errs by {our_error:.3g}, and PyTorch's by {their_error:.3g}")
