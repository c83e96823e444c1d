"""The one door through which every Triton kernel is launched."""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from fastcore_at.kernels.fallback import warn_once

INTERPRETING: bool = triton.knobs.runtime.interpret
LONGEST_LATER_AXIS = 65_535
"""CUDA's limit on a grid's second and third axes."""
# What Triton's cache raises for a read-only or full folder, a damaged entry, and a missing part of one.
_CACHE_ERRORS = (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError)


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


# Not thread-local: autograd runs a CUDA backward pass on a thread of its own.
_recorders: list[list[Launch]] = []


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect the launches made inside the block."""
    _recorders.append([])
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def tensors_in(args: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among `args`, those in lists and descriptors too."""
    for arg in args:
        if isinstance(arg, torch.Tensor):
            yield arg
        elif isinstance(arg, TensorDescriptor):
            yield arg.base
        elif isinstance(arg, list | tuple):
            yield from tensors_in(arg)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its tensors. On the meta device it is only recorded."""
    if 0 in grid:
        return
    for launches in _recorders:
        launches.append(Launch(kernel, grid, args, options))
    device = next(tensors_in(args)).device
    if device.type == "meta":
        return
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        try:
            kernel[grid](*args, **options)
        except _CACHE_ERRORS as error:
            # These come before anything has run. Once built, the kernel stays in memory.
            with _spare_cache():
                kernel[grid](*args, **options)
            warn_once(
                "Triton's cache",
                f"Triton's cache in {triton.knobs.cache.dir} cannot be used, so each run compiles again: "
                f"{error!r}. Delete it, or name another folder with TRITON_CACHE_DIR.",
            )


@contextlib.contextmanager
def _spare_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        yield
