"""Runs a step for the sake of looking at it, and puts back all that it changed."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastcore_at.engine.loops import Action, Loops

T = TypeVar("T")

# Elements. Comparing makes several copies, and a store of perturbations can fill much of the device.
_COMPARED_AT_ONCE = 2**24


def generator_states(device: torch.device) -> dict[str, Tensor]:
    """PyTorch's own generators, which dropout draws from."""
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **on_gpu}


def restore_generators(states: dict[str, Tensor], device: torch.device) -> None:
    if "cpu" in states:
        torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


class Trials:
    """Each starts from `state` and `device`'s generator as they are now, and leaves them so."""

    def __init__(
        self,
        state: Sequence[Tensor],
        device: torch.device,
        loops: Loops | None = None,
        *,
        on_host: bool = False,
    ) -> None:
        self._state, self._device, self._loops = list(state), device, loops
        self._start = [tensor.to("cpu", copy=True) if on_host else tensor.clone() for tensor in state]
        # Beside a GPU, the CPU's generator may be in use by another thread.
        self._generator = {kind: s for kind, s in generator_states(device).items() if kind == device.type}

    def undone(self, action: Callable[[], T]) -> T:
        try:
            with self._loops.surveying() if self._loops else contextlib.nullcontext():
                return action()
        finally:
            try:
                self._restore()
            except BaseException:
                # Ctrl-C can land here too.
                self._restore()
                raise

    def outcome(self, run: Action, steps: int) -> list[Tensor]:
        """The state after `steps` calls."""
        return self.undone(lambda: [tensor.clone() for tensor in self._after(run, steps)])

    def error(self, run: Action, steps: int, expected: Sequence[Tensor]) -> float:
        """The largest distance of any tensor from `expected`, as a share of how far that moved."""

        def shares() -> list[float]:
            tensors = zip(self._after(run, steps), expected, self._start, strict=True)
            return [_distance(ours, aim) / max(_distance(aim, start), 1e-30) for ours, aim, start in tensors]

        return max(self.undone(shares))

    def _after(self, run: Action, steps: int) -> list[Tensor]:
        for _ in range(steps):
            run()
        return self._state

    def _restore(self) -> None:
        if self._state:
            torch._foreach_copy_(self._state, self._start)
        restore_generators(self._generator, self._device)


def _distance(first: Tensor, second: Tensor) -> float:
    def parts(tensor: Tensor) -> Iterator[Tensor]:
        for part in torch.atleast_1d(tensor).chunk(1 + tensor.numel() // _COMPARED_AT_ONCE):
            yield part.nan_to_num(-1, 1, -1) if part.is_floating_point() else part.double()

    return math.hypot(*(float(torch.dist(*pair)) for pair in zip(parts(first), parts(second), strict=True)))


class PeakMemory(TorchDispatchMode):
    """The most bytes that the results of the block's operators have held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(tree: object) -> set[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}
