"""Loops on a shrinking batch, whose lengths exist only on the device.

A graph's shapes are fixed. So a step with such a loop is cut into several graphs: the part before it, the
loop's body at each of a few sizes, and the part after it. The host reads the counts, and replays the bodies.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

Action = Callable[[], None]

# Each size has its own kernel proofs and tuning. With eight, a step wastes a sixteenth of a batch on average.
_MOST_SIZES, _SMALLEST = 8, 4


class Graphs(Protocol):
    def recording(self) -> contextlib.AbstractContextManager[Action]: ...

    def record(self, action: Action) -> Action: ...


def prefix_sizes(size: int) -> list[int]:
    """Rising to `size`, by a power of two, so that an epoch's short batch shares a full one's kernels."""
    stride = max((1 << (size - 1).bit_length()) // _MOST_SIZES, _SMALLEST)
    return [*range(stride, size, stride), size]


def schedule(counts: Sequence[int], size: int) -> list[int]:
    """The batch size of each step that has a sample to move."""
    sizes = prefix_sizes(size)
    return [next(fit for fit in sizes if fit >= count) for count in counts if count]


class _Pieces:
    """A step that is being recorded."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs, self.open = graphs, contextlib.ExitStack()
        self.actions: list[Action] = []

    def begin(self) -> None:
        self.actions.append(self.open.enter_context(self.graphs.recording()))

    def replay(self) -> None:
        for action in self.actions:
            action()


class Loops:
    """Runs `Network.repeat`."""

    def __init__(self) -> None:
        self.assumed: Sequence[int] | None = None
        """The counts on the meta device, which has no values. By default every step is full."""
        self._surveying = False
        self._pieces: _Pieces | None = None

    @contextlib.contextmanager
    def surveying(self) -> Iterator[None]:
        """Inside, a loop or its replay reads nothing and runs once at each size, to tune or prove them."""
        before, self._surveying = self._surveying, True
        try:
            yield
        finally:
            self._surveying = before

    def record(self, action: Action, graphs: Graphs) -> Action:
        """A replay of `action`, cut at its loops."""
        self._pieces = pieces = _Pieces(graphs)
        try:
            with pieces.open:
                pieces.begin()
                action()
        finally:
            self._pieces = None
        return pieces.replay

    def repeat(self, step: Callable[[int], None], counts: Tensor, size: int, sure: int) -> None:
        # The first step folds the weights, which every body then reads.
        sure = max(sure, 1)

        def lead() -> None:
            for _ in range(sure):
                step(size)

        # The largest first, so that the others fit into the memory that it frees.
        bodies: dict[int, Action] = {n: functools.partial(step, n) for n in reversed(prefix_sizes(size))}
        if len(counts) <= sure:
            lead()
        elif (pieces := self._pieces) is None:
            self._run(lead, bodies, counts, sure)
        else:
            pieces.open.close()
            recorded = pieces.graphs.record(lead), {n: pieces.graphs.record(bodies[n]) for n in bodies}
            pieces.actions.append(functools.partial(self._run, *recorded, counts, sure))
            pieces.begin()

    def _run(self, lead: Action, bodies: Mapping[int, Action], counts: Tensor, sure: int) -> None:
        size = max(bodies)
        if self._surveying:
            lead()
            sizes = sorted(bodies)
        else:
            sizes = schedule(self._read_during(lead, counts, size)[sure:], size)
        for fit in sizes:
            bodies[fit]()

    def _read_during(self, lead: Action, counts: Tensor, size: int) -> Sequence[int]:
        """The counts travel while the device works on `lead`, so it never waits for the host."""
        arrived = None
        if counts.is_cuda:
            stream, counts = torch.cuda.current_stream(counts.device), counts.to("cpu", non_blocking=True)
            arrived = stream.record_event()
        lead()
        if arrived is not None:
            arrived.synchronize()
        return (self.assumed or [size] * len(counts)) if counts.is_meta else counts.tolist()
