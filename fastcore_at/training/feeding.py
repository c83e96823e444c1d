"""Keeps the feed of the phase in progress open, and the engine in step with it."""

import dataclasses
from collections.abc import Callable

from fastcore_at.engine.engine import Engine
from fastcore_at.loaders.training_feed import TrainingFeed
from fastcore_at.training.timetable import Phase, Timetable


class Feeding:
    def __init__(
        self, timetable: Timetable, engine: Engine, open_for: Callable[[Phase], TrainingFeed]
    ) -> None:
        self.timetable, self._engine, self._open_for = timetable, engine, open_for
        self._open: tuple[Phase, TrainingFeed] | None = None

    def begin(self, epoch: int, position: int) -> TrainingFeed:
        """The feed, at the step numbered `position` in the epoch."""
        phase, engine, replays = self.timetable.phase_of(epoch), self._engine, self.timetable.replays
        if self._open is None or self._open[0] is not phase:
            if self._open is not None:
                self.close()
            self._open = phase, self._open_for(phase)
            batches = len(phase.order.sizes)
            engine.extent = dataclasses.replace(engine.extent, batches_per_epoch=batches)
            engine.clock_offset = epoch * batches - self.timetable.first_steps[epoch] // replays
        self._open[1].begin(epoch, position // replays)
        return self._open[1]

    def failures(self) -> dict[int, str]:
        """Why each sample that any rank has had to replace in this phase would not decode."""
        own = dict(self._open[1].failures) if self._open else {}
        return {index: cause for each in self._engine.ranks.each(own) for index, cause in each.items()}

    def close(self) -> None:
        """Also frees the graphs that read from the feed."""
        self._engine.close()
        if self._open is not None:
            (_, feed), self._open = self._open, None
            feed.close()
