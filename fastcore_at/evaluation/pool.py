"""Keeps an attack's slots full, and advances them: on a GPU, by replaying one graph."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore_at.attacks.oracle import Oracle
from fastcore_at.attacks.search import Attack, Slots
from fastcore_at.engine import capture
from fastcore_at.evaluation.judge import SMALLEST_BATCH, Judge
from fastcore_at.evaluation.oracles import Narrow
from fastcore_at.evaluation.recording import capture_attack
from fastcore_at.kernels.proof import cudnn_switch

IDLE = -1
# What a pool of a new size costs, in iterations of the full one. Fused kernels take seconds to prove.
_TUNING, _CAPTURING = 1000, 30
_FEWEST_SLOTS = 8
# What a look of the host's costs, in iterations.
_LOOK = 0.5


@functools.cache
def rhythm(iterations: int, on_gpu: bool) -> tuple[int, int]:
    """For runs of this length, the iterations in a replay, and the replays between two looks of the host.

    Slots change hands only at a look, so a run is looked at after the same steps whichever slot it is in.
    """
    repeats = 4 if iterations > 1000 else 1
    longest = max(20, iterations // 64) if on_gpu else repeats
    period = min(
        range(repeats, longest + 1, repeats), key=lambda each: -(-iterations // each) * (each + _LOOK)
    )
    return repeats, period // repeats


@functools.cache
def widen_heap() -> None:
    """glibc returns a pass's activations to the system, and faults them in again at the next.

    It keeps up to twice the largest block that has been freed, of those under 32 MiB. See mallopt(3).
    """
    np.empty(31 * 2**20, np.uint8)


class Searcher:
    """An oracle with its graphs. Each replay folds the weights anew, so it sees changes to them."""

    def __init__(self, oracle: Oracle, judge: Judge, capacity: int, captured: bool) -> None:
        self.oracle, self.capacity, self.device = oracle, capacity, judge.device
        self._model, self._tuned = judge.model, isinstance(oracle, Narrow)
        self._graphs = capture.graphs_for(self.device) if captured else None
        self._captures = True
        widen_heap()
        # On a GPU each new size costs time with or without a graph, so slots idle there rather than shrink.
        self._fixed_sizes = self._graphs is not None or self.device.type == "cuda"
        self._slots: dict[tuple[Attack[Any], int], Slots] = {}
        self._replays: dict[tuple[Attack[Any], int], capture.Action] = {}

    def size_for(self, attack: Attack[Any], count: int, iterations_left: int, present: int) -> int:
        """How many slots should hold `count` runs. `present` is how many do now, or 0."""
        if not self._fixed_sizes:
            return max(count, SMALLEST_BATCH)
        size = present or self.capacity
        price = self.capacity * (_TUNING if self._tuned else _CAPTURING)
        chosen, smaller = size, size // 2
        while smaller >= max(count, _FEWEST_SLOTS):
            if (attack, smaller) in self._slots or (size - smaller) * iterations_left >= price:
                chosen = smaller
            smaller //= 2
        return chosen

    def slots(self, attack: Attack[Any], size: int, like: Slots) -> Slots:
        """New ones are filled from `like`: idle slots run too, and the proofs need real values."""
        if (attack, size) in self._slots:
            return self._slots[attack, size]
        made = _rows(like, torch.arange(size, device=self.device) % len(like.x))
        if self._fixed_sizes:
            self._slots[attack, size] = made
        return made

    def advance(self, attack: Attack[Any], slots: Slots) -> int:
        """Run on to the next look, and return the number of iterations."""
        repeats, replays = rhythm(attack.iterations, self.device.type == "cuda")

        def eager() -> None:
            with (
                cudnn_switch("benchmark", True),
                cudnn_switch("deterministic", True),
                self.oracle.stretch(),
            ):
                for _ in range(repeats):
                    attack.advance(slots, self.oracle)

        key = attack, len(slots.x)
        if self._graphs is not None and self._captures and key not in self._replays:
            replay = capture_attack(eager, list(vars(slots).values()), self._model, self._graphs)
            # One attack's failure would be the next one's too.
            self._captures = replay is not eager
            if self._captures:
                self._replays[key] = replay
        for _ in range(replays):
            self._replays.get(key, eager)()
        return repeats * replays


def _rows(slots: Slots, index: Tensor) -> Slots:
    """A copy of those rows, in the same memory format."""

    def taken(field: Tensor) -> Tensor:
        is_last = field.ndim == 4 and not field.is_contiguous()
        return field[index].contiguous(
            memory_format=torch.channels_last if is_last else torch.contiguous_format
        )

    return type(slots)(**{name: taken(field) for name, field in vars(slots).items()})


class Pool:
    """The runs in progress. The host knows each slot's job and age, and so reads back only its margin."""

    slots: Slots

    def __init__(self, searcher: Searcher, attack: Attack[Any]) -> None:
        self._searcher, self._attack = searcher, attack
        self.jobs = self.ages = np.zeros(0, np.int64)

    @property
    def busy(self) -> np.ndarray:
        return np.flatnonzero(self.jobs != IDLE)

    def refill(self, jobs: np.ndarray, fresh: Slots | None) -> None:
        """Add the runs `fresh`, and move to a smaller pool if that pays."""
        busy, attack = self.busy, self._attack
        left = attack.iterations - (0 if len(jobs) else int(self.ages[busy].min()))
        size = self._searcher.size_for(attack, len(busy) + len(jobs), left, len(self.jobs))
        if size != len(self.jobs):
            kept = _rows(self.slots, self._on_device(busy)) if len(busy) else None
            kept_jobs, kept_ages, like = self.jobs[busy], self.ages[busy], kept or fresh
            assert like is not None
            self.slots = self._searcher.slots(attack, size, like)
            self.jobs, self.ages = np.full(size, IDLE), np.zeros(size, np.int64)
            self._put(kept, kept_jobs, kept_ages)
        self._put(fresh, jobs, 0)

    def advance(self) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's lowest margin, and whether its run has been unsound. Waits for the device."""
        self.ages += self._searcher.advance(self._attack, self.slots)
        lowest, unsound = torch.stack((self.slots.lowest, self.slots.unsound)).cpu().numpy()
        return lowest, unsound > 0

    def take_witnesses(self, places: np.ndarray) -> Tensor:
        """These slots forget their margins, so that one which is not confirmed hides no later success."""
        index = self._on_device(places)
        self.slots.lowest.index_fill_(0, index, torch.inf)
        return self.slots.witness[index]

    def _on_device(self, places: np.ndarray) -> Tensor:
        return torch.from_numpy(places).to(self._searcher.device)

    def _put(self, runs: Slots | None, jobs: np.ndarray, ages: np.ndarray | int) -> None:
        if runs is None:
            return
        places = np.flatnonzero(self.jobs == IDLE)[: len(jobs)]
        index = self._on_device(places)
        for name, rows in vars(runs).items():
            getattr(self.slots, name).index_copy_(0, index, rows)
        self.jobs[places], self.ages[places] = jobs, ages
