"""Runs weight gradients on a second stream, beside the memory-bound kernels of the backward pass."""

import functools
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

# How many calls the second stream may fall behind. Each keeps its inputs from being freed.
_LAG = 2


@functools.cache
def _spare_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(2)]


def _second_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out its few streams in turn, so a later capture may run on one of these."""
    return next(stream for stream in _spare_streams(device) if stream != torch.cuda.current_stream(device))


class Overlap:
    """Forks and joins with events alone, so it works inside a CUDA graph.

    The allocator reuses a freed block on the stream that it came from, at once. So inputs are held until the
    main stream has waited for their reader, and each fork waits for the main stream, which reads the results.
    """

    def __init__(self) -> None:
        self._running: deque[tuple[torch.cuda.Event, tuple[Tensor, ...]]] = deque()

    def run(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """The result may be read only after `join`."""
        device = inputs[0].device
        if not _has_streams(device):
            return function(*inputs)
        self._catch_up(_LAG - 1)
        second = _second_stream(device)
        second.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(second):
            try:
                return function(*inputs)
            finally:
                self._running.append((second.record_event(), inputs))

    def join(self) -> None:
        self._catch_up(0)

    def _catch_up(self, left: int) -> None:
        while len(self._running) > left:
            done, inputs = self._running.popleft()
            torch.cuda.current_stream(inputs[0].device).wait_event(done)


def _has_streams(device: torch.device) -> bool:
    return device.type == "cuda"
