"""Chooses among an operator's bodies for each shape: time, verify, and remember the winner on disk."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import triton

from fastcore_at.kernels.fallback import FastPathError, abandon, logger
from fastcore_at.kernels.network.choices import entry_name, recall, remember
from fastcore_at.kernels.operator import Operator
from fastcore_at.kernels.proof import with_copies

R = TypeVar("R")
Candidates = dict[str, Callable[..., Any]]
"""By name, the likeliest first."""

LIBRARY = "cudnn"
_CALLS, _ROUNDS = 8, 3
_HEAD_START_CYCLES = 4_000_000

_preferred: list[str] = []

rejected: dict[str, Exception] = {}
"""Each candidate that has failed in this process, with the first cause."""


@contextlib.contextmanager
def preferring(kind: str) -> Iterator[None]:
    """Take the candidate whose name starts with `kind` wherever there is one, untimed."""
    _preferred.append(kind)
    try:
        yield
    finally:
        _preferred.pop()


def _preference() -> str:
    kind = _preferred[-1] if _preferred else os.environ.get("FASTCORE_AT_CONVOLUTIONS", "")
    if kind not in ("", "descriptors", "pointers", LIBRARY):
        raise ValueError(
            f"FASTCORE_AT_CONVOLUTIONS must be descriptors, pointers or {LIBRARY}, not {kind!r}."
        )
    return kind


def gpu_milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    """The GPU's time for one call, without Python's, as inside a graph."""
    best = math.inf
    with torch.cuda.device(device):
        call()
        torch.cuda.synchronize()
        for _ in range(_ROUNDS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            # The GPU spins while the host queues the calls, which then run back to back.
            torch.cuda._sleep(_HEAD_START_CYCLES)
            start.record()
            for _ in range(_CALLS):
                call()
            end.record()
            end.synchronize()
            best = min(best, start.elapsed_time(end) / _CALLS)
    return best


def choose(
    operator: Operator[..., Any],
    candidates: Candidates,
    args: Sequence[Any],
    timer: Callable[[Callable[[], Any], torch.device], float] = gpu_milliseconds,
) -> str:
    """The name of the fastest candidate that passes the operator's proof. `args` are left unchanged."""
    device = args[0].device
    entry = entry_name(operator.name, args)
    failures: dict[str, Exception] = {}
    times: dict[str, float] = {}

    def survives(trial: Callable[[str], None], name: str) -> bool:
        form = f"the {name} form of {operator.name} in {args[0].dtype}"
        # A race shows only now and then, so a tiling that has erred on one shape is trusted with no other.
        if name != LIBRARY and isinstance(rejected.get(form), FastPathError):
            failures[name] = rejected[form]
            return False
        try:
            trial(name)
        except triton.OutOfResources:
            return False  # The tile is too large for this GPU's shared memory.
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # The traceback would keep the proof's tensors alive.
            failures[name] = error.with_traceback(None)
            if rejected.setdefault(form, error) is error:
                logger.warning("The tuner has rejected %s: %s", form, error)
            return False
        return True

    def prove(name: str) -> None:
        operator.prove(candidates[name], args)

    def time(name: str) -> None:
        times[name] = timer(functools.partial(candidates[name], *with_copies(args, operator.mutated)), device)

    def remembered() -> str | None:
        name = recall(entry, candidates)
        return name if name and name not in failures and survives(prove, name) else None

    if choice := remembered():
        return choice
    # A proof costs far more than a timing, so the losers get none.
    ranking = sorted((name for name in candidates if survives(time, name)), key=times.__getitem__)
    if (winner := next((name for name in ranking if survives(prove, name)), None)) is None:
        raise RuntimeError("none of its forms works here") from next(iter(failures.values()), None)
    # While one tiling is left the fast path stands, in strict mode too.
    if failures and times.keys() - failures.keys() == {LIBRARY}:
        abandon(f"Triton for {operator.name} on {tuple(args[0].shape)}", next(iter(failures.values())))
    # Candidates round differently, so processes that tuned at once all take the first one's choice.
    if choice := remembered():
        return choice
    # A rival that could not be built may have met a passing trouble, such as a full disk.
    if all(isinstance(failure, FastPathError) for failure in failures.values()):
        remember(entry, winner)
    return winner


class Tuned(Operator[..., R]):
    """An operator whose fast body is the best of `candidates_for(*args)`."""

    def __init__(self, name: str, candidates_for: Callable[..., Candidates], **definition: Any) -> None:
        super().__init__(name, triton=self._best, **definition)
        self._candidates_for = candidates_for
        self._chosen: dict[Hashable, str] = {}

    def _best(self, *args: Any) -> R:
        candidates, kind = self._candidates_for(*args), _preference()
        choice = next((name for name in candidates if name.startswith(kind)), next(iter(candidates)))
        if not kind:
            choice = self._chosen.get(self._key(args), choice)
        return candidates[choice](*args)

    def _key(self, args: Sequence[Any]) -> Hashable:
        return _preference(), super()._key(args)

    def _check(self, fast: Callable[..., R], args: Sequence[Any]) -> None:
        candidates = self._candidates_for(*args)
        if args[0].is_cuda and len(candidates) > 1 and not _preference():
            self._chosen[self._key(args)] = choose(self, candidates, self._exercised(*args))
        else:
            super()._check(fast, args)
