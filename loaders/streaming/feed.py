"""A training feed whose batches arrive from a prefetcher."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fastcore_at.errors import FastcoreError
from fastcore_at.loaders.order import Order
from fastcore_at.loaders.streaming.assembly import Job
from fastcore_at.loaders.streaming.crops import DRAWS
from fastcore_at.loaders.streaming.prefetch import Prefetcher
from fastcore_at.loaders.training_feed import Augmentation, Drawn, TrainingFeed


class StreamingFeed(TrainingFeed):
    """`ready` puts a batch in the fixed inputs, and `draw` augments it there as the resident feed would."""

    def __init__(
        self,
        prefetcher: Prefetcher,
        order: Order,
        augmentation: Augmentation,
        dtype: torch.dtype,
        layout: torch.memory_format,
    ) -> None:
        super().__init__(order, augmentation, dtype, layout)
        self._prefetcher: Prefetcher | None = prefetcher
        self._inputs, self.failures = prefetcher.inputs, prefetcher.failures
        self._coming: tuple[int, int] | None = None
        self._present: int | None = None

    def begin(self, epoch: int, batch: int = 0) -> None:
        prefetcher, place = self._open(), self.order.settled(epoch, batch)
        if place != self._coming:
            prefetcher.start(_jobs(self.order, *place, crops=self._augmentation.resized_crop > 0))
        self._coming, self._present = place, None

    def ready(self, batch: int) -> None:
        prefetcher = self._open()
        if batch == self._present:
            return
        if self._coming is None or batch != self._coming[1]:
            raise FastcoreError(f"Batch {batch} is not the feed's next. Call begin(epoch, {batch}) first.")
        prefetcher.advance()
        self._coming, self._present = self.order.settled(self._coming[0], batch + 1), batch

    def draw(self, size: int, key: Tensor, advance: int | Tensor = 1) -> Drawn:
        rows, labels, indices = self._inputs.facts[:, :size].clone()
        x, crop = self._augmented(self._inputs.images, rows, key)
        return Drawn(x, labels, indices, crop)

    def mutated(self) -> list[Tensor]:
        # DALI's threads may wait for the whole GPU, which breaks a capture even in thread_local mode.
        self._open().rest()
        return []

    def close(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
        self._prefetcher = None

    def _open(self) -> Prefetcher:
        if self._prefetcher is None:
            raise FastcoreError("This feed is closed.")
        return self._prefetcher


def _jobs(order: Order, first_epoch: int, first_batch: int, crops: bool) -> Iterator[Job]:
    """Endless, so that an epoch's first batches are made while the one before ends."""
    for epoch in itertools.count(first_epoch):
        indices = order.indices(epoch)
        for batch in range(first_batch if epoch == first_epoch else 0, len(order.sizes)):
            draws = order.crop_draws(epoch, batch, DRAWS) if crops else None
            yield Job(indices[batch * order.sizes[0] :][: order.sizes[batch]], draws)
