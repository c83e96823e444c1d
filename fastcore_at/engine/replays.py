"""Keeps a model's captured steps while they are true of it, and decides when to do without."""

import gc
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from fastcore_at.engine import capture
from fastcore_at.engine.host_state import describe, tf32_switches
from fastcore_at.engine.loops import Action, Loops
from fastcore_at.engine.ranks import ALONE, Ranks
from fastcore_at.engine.trials import Trials
from fastcore_at.kernels.fallback import FastPathError, abandon

T = TypeVar("T")

MOST_GRAPHS = 12
# A capture costs about as much as ten steps.
_MOST_MISSES_IN_A_ROW = 2 * MOST_GRAPHS


class Replays(Generic[T]):
    """Each is kept as a `T`, under a key that holds `frozen()`. They share a pool, and are freed together."""

    def __init__(
        self, model: nn.Module, loops: Loops, device: torch.device, wanted: bool, ranks: Ranks = ALONE
    ) -> None:
        self._model, self._loops, self._device, self._ranks = model, loops, device, ranks
        self._graphs = capture.graphs_for(device) if wanted and ranks.can_be_captured else None
        self._kept: dict[Hashable, T] = {}
        self._last_key: Hashable = None
        self._misses_in_a_row = 0

    def __len__(self) -> int:
        return len(self._kept)

    def frozen(self) -> Hashable:
        """What a graph would freeze of the model and of PyTorch's switches."""
        if self._graphs is None:
            return None
        return describe(self._model), tf32_switches()

    def find(self, key: Hashable) -> T | None:
        if self._graphs is None:
            return None
        found = self._kept.get(key)
        is_new = found is None and key != self._last_key
        self._last_key, self._misses_in_a_row = key, self._misses_in_a_row + 1 if is_new else 0
        return found

    def wants_more(self) -> bool:
        """Whether to capture what `find` has missed. Not while every call differs from the one before."""
        if self._misses_in_a_row > _MOST_MISSES_IN_A_ROW:
            cause = "the batch's shape, the method's options or the model's attributes change at each call"
            abandon("new CUDA graphs for now", FastPathError(cause))
            return False
        return self._graphs is not None

    def keep(self, key: Hashable, replay: T) -> T:
        self._kept[key] = replay
        return replay

    def clear(self) -> None:
        self._kept.clear()
        self._last_key = None
        if self._graphs is not None:
            self._graphs = capture.graphs_for(self._device)
            if self._ranks.joined:
                gc.collect()

    def give_up(self) -> None:
        self._graphs = None
        self.clear()

    def capture(self, action: Action, state: Sequence[Tensor], *, trains: bool = True) -> Action | None:
        """A proven replay of `action`, which changes only `state`. After a None, nothing is captured again.

        Raises torch.OutOfMemoryError, with `state` intact, only if `action` does not fit uncaptured either.
        """
        if len(self._kept) >= MOST_GRAPHS:
            self.clear()
        assert self._graphs is not None
        try:
            replay = capture.capture(
                action, state, self._model, self._graphs, self._loops, self._ranks, trains=trains
            )
        except torch.OutOfMemoryError:
            # Its traceback holds the memory until this block ends.
            replay = None
        if replay is None:
            self._try_with_all_memory(action, state)
            abandon(capture.PATH, FastPathError("the device has too little memory for it"))
        elif replay is not action:
            return replay
        self.give_up()
        return None

    def _try_with_all_memory(self, action: Action, state: Sequence[Tensor]) -> None:
        """The first try ran beside a copy of the state, and beside the pool of the earlier graphs."""
        self.clear()
        gc.collect()
        with self._ranks.failing_together(), self._ranks.apart():
            Trials(state, self._device, self._loops, on_host=True).undone(action)
