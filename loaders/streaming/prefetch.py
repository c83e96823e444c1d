"""Keeps a few batches on their way to the step's fixed inputs."""

import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from fastcore_at.loaders.streaming.assembly import Assembler, Job
from fastcore_at.loaders.streaming.slots import Buffers, Slot

SLOTS = 4
LANES = 2
"""Batches in the making at once, so that no core idles while the slowest image of one is decoded."""


class Prefetcher:
    """Its threads and buffers last until `close`, however often it is started."""

    def __init__(self, assembler: Assembler, inputs: Buffers) -> None:
        self.inputs, self._assembler, device = inputs, assembler, inputs.images.device
        # PyTorch hands out streams in turn from a pool for each priority. So this is never one that captures.
        self._copy_stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._slots = [Slot(inputs, self._copy_stream) for _ in range(SLOTS)]
        self._lanes = ThreadPoolExecutor(LANES, "fastcore-at-loader", _use_stream, (self._copy_stream,))
        self._jobs: Iterator[Job] = iter(())
        self._pending: deque[tuple[Slot, Future[dict[int, str]]]] = deque()
        self.failures: dict[int, str] = {}

    def start(self, jobs: Iterator[Job]) -> None:
        """Drop what is on its way, and begin on `jobs`."""
        self._abandon()
        self._jobs = jobs
        for slot in self._slots:
            self._submit(slot)

    def advance(self) -> None:
        """Put the next job's batch in `inputs`."""
        slot, future = self._pending[0]
        failures = future.result()
        self._pending.popleft()
        slot.deliver()
        self._submit(slot)
        for index in sorted(failures.keys() - self.failures.keys()):
            self.failures[index] = failures[index]
            warnings.warn(
                f"Sample {index} would not decode, so it is replaced: {failures[index]}", stacklevel=1
            )

    def rest(self) -> None:
        """Wait for what is on its way. Nothing then runs in the background until the next `advance`."""
        wait([future for _, future in self._pending])

    def close(self) -> None:
        self._abandon()
        self._lanes.shutdown()
        self._assembler.close()
        self._slots.clear()

    def _submit(self, slot: Slot) -> None:
        if (job := next(self._jobs, None)) is not None:
            self._pending.append((slot, self._lanes.submit(_fill, self._assembler, slot, job)))

    def _abandon(self) -> None:
        wait([future for _, future in reversed(self._pending) if not future.cancel()])
        self._pending.clear()


def _use_stream(stream: torch.cuda.Stream | None) -> None:
    if stream is not None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)


def _fill(assembler: Assembler, slot: Slot, job: Job) -> dict[int, str]:
    slot.claim()
    try:
        return assembler.fill(slot, job)
    finally:
        slot.seal()
