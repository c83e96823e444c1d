"""A run's steps: how many each epoch has, and at which image and batch size."""

import bisect
import itertools
from dataclasses import dataclass

from fastcore_at.engine.ranks import Ranks
from fastcore_at.errors import InputError
from fastcore_at.loaders.order import Order
from fastcore_at.loaders.training_feed import Augmentation
from fastcore_at.training.schedule import rates_at
from fastcore_at.training.settings import Settings
from fastcore_at.training.splits import Splits


@dataclass(frozen=True)
class Phase:
    epochs: range
    order: Order
    augmentation: Augmentation
    image_size: int | None
    """None is the data's own."""


class Timetable:
    """`replays` is the number of steps that each batch gets."""

    def __init__(self, settings: Settings, splits: Splits, replays: int, ranks: Ranks) -> None:
        self._settings, self.replays = settings, replays
        # However short the run, it ends at the size that it is validated at.
        ends = [min(round(share * settings.epochs), settings.epochs - 1) for share in settings.phase_ends]
        spans = itertools.starmap(range, itertools.pairwise((0, *ends, settings.epochs)))
        scales = zip((*settings.phase_sizes, 1), (*settings.phase_batches, 1), strict=True)
        self.phases = [
            _phase(settings, splits, ranks, span, *scale)
            for span, scale in zip(spans, scales, strict=True)
            if span
        ]
        lengths = (self.length(epoch) for epoch in range(settings.epochs))
        self.first_steps = list(itertools.accumulate(lengths, initial=0))
        self.total = self.first_steps[-1]

    def phase_of(self, epoch: int) -> Phase:
        return next(phase for phase in self.phases if epoch in phase.epochs)

    def length(self, epoch: int) -> int:
        return len(self.phase_of(epoch).order.sizes) * self.replays

    def epochs_after(self, steps: int) -> float:
        epoch = min(bisect.bisect(self.first_steps, steps), self._settings.epochs) - 1
        return epoch + (steps - self.first_steps[epoch]) / self.length(epoch)

    def rates(self, step: int) -> tuple[float, float]:
        """The learning rate and the momentum. They follow the epochs, whatever the batch size."""
        if len(self.phases) == 1:
            return rates_at(self._settings, step, self.total)
        epochs = self._settings.epochs
        length = self.length(epochs - 1)
        return rates_at(self._settings, self.epochs_after(step) * length, epochs * length)


def _phase(
    settings: Settings, splits: Splits, ranks: Ranks, epochs: range, size: float, batch: float
) -> Phase:
    _, height, width = splits.train.shape
    if size != 1 and height != width:
        raise InputError(
            "phase_sizes needs square images. Set image_size, or end the phases: --set phase_ends="
        )
    batch_size = settings.batch_size
    if batch != 1:
        batch_size = max(round(batch * batch_size / ranks.world), 2) * ranks.world
    extra = len(splits.extra) if splits.extra else 0
    order = Order(
        len(splits.train), batch_size, settings.seed, ranks.rank, ranks.world, extra, settings.extra_share
    )
    if min(order.sizes) < 2:
        raise InputError(f"Each of the {ranks.world} ranks needs at least 2 images of a batch.")
    pad, cutout = int(settings.pad * size), int(settings.cutout * size)
    augmentation = Augmentation(
        pad, settings.flip, cutout, settings.fill, settings.auto_augment, settings.resized_crop
    )
    return Phase(epochs, order, augmentation, None if size == 1 else max(round(size * height), 1))
