"""Decides whether a call runs fused, and keeps a model's programs for as long as they are true of it."""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at.engine.fusion.program import Program
from fastcore_at.engine.fusion.snapshot import Snapshot
from fastcore_at.engine.fusion.tracing import Taps, UntraceableError, trace
from fastcore_at.kernels.fallback import abandon
from fastcore_at.kernels.network.tiles import wide_type
from fastcore_at.kernels.operator import runs_triton

_KEPT_PROGRAMS = 8
# A model whose attributes change with every call is not worth tracing every time.
_MOST_TRACES_IN_A_ROW = 16

_forcing: list[None] = []


@contextlib.contextmanager
def forced() -> Iterator[None]:
    """Run the fused program even where the kernels' references serve it: on the CPU, and in float64."""
    _forcing.append(None)
    try:
        yield
    finally:
        _forcing.pop()


def _pays(device: torch.device, dtype: torch.dtype) -> bool:
    if _forcing:
        return True
    # Triton's interpreter has no bf16 arithmetic.
    if dtype == torch.float64 or (device.type == "cpu" and dtype == torch.bfloat16):
        return False
    return device.type == "meta" or runs_triton(device)


def _is_transformed() -> bool:
    """Compilers and torch.func get the plain model, which they understand."""
    return (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    )


class Fuser:
    """`watched` is a module whose output the programs return as the features.

    Each of `taps` rewrites a module's output.
    """

    # With no __dict__, its cache is no part of the snapshot of a model that holds it.
    __slots__ = ("_programs", "_taps", "_traces_in_a_row", "_watched", "model")

    def __init__(self, model: nn.Module, watched: nn.Module | None = None, taps: Taps | None = None) -> None:
        self.model, self._watched, self._taps = model, watched, taps
        self._programs: OrderedDict[Hashable, Program | None] = OrderedDict()
        self._traces_in_a_row = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Fuser, (self.model, self._watched, self._taps)

    def program(self, images: Any, dtype: torch.dtype) -> Program | None:
        """None if this call should run the plain model."""
        if _is_transformed() or type(images) is not Tensor or not _pays(images.device, dtype):
            return None
        key = (
            Snapshot(self.model),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cuda" if images.is_cuda else "cpu"),
        )
        if key in self._programs:
            self._traces_in_a_row = 0
            self._programs.move_to_end(key)
        elif self._traces_in_a_row < _MOST_TRACES_IN_A_ROW:
            self._traces_in_a_row += 1
            self._programs[key] = self._build()
            if len(self._programs) > _KEPT_PROGRAMS:
                self._programs.popitem(last=False)
        program = self._programs.get(key)
        return program if program and program.has_parameters_of(wide_type(dtype), images.device) else None

    def _build(self) -> Program | None:
        try:
            program = Program(trace(self.model, self._watched, self._taps))
        except UntraceableError:
            return None
        except Exception as error:
            abandon("the fused network", error)
            return None
        return program if program.regions else None
