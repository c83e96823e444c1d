"""What a run shows while it trains."""

import contextlib
import os
import statistics
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from torch import Tensor

from fastcore_at.engine.metrics import Metrics
from fastcore_at.training.validation import BUDGET

_GPU_STEPS_BETWEEN_LOOKS = 16


class Pace:
    """Recent speed, and the time left with validation counted. Medians keep tuning and capture out of it."""

    def __init__(self, steps: int, epochs: int, validations: int) -> None:
        self.steps, self._epochs, self._validations = steps, epochs, validations
        self._step_times: deque[float] = deque(maxlen=64)
        self._validation_times: deque[float] = deque(maxlen=3)
        self._watch_times: deque[float] = deque(maxlen=3)

    def add_steps(self, count: int, seconds: float) -> None:
        self._step_times.append(seconds / count)

    def add_inspection(self, seconds: float, full: bool) -> None:
        (self._validation_times if full else self._watch_times).append(seconds)

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self._step_times) if len(self._step_times) >= 3 else None

    def seconds_left(self, steps_done: int, epochs_done: int) -> float | None:
        if (step := self.step_seconds) is None:
            return None
        validations = self._validations - epochs_done * self._validations // self._epochs
        validation = statistics.median_low(
            self._validation_times or [BUDGET * step * self.steps / self._validations]
        )
        watching = (self._epochs - epochs_done - validations) * statistics.median_low(
            self._watch_times or [0]
        )
        return (self.steps - steps_done) * step + validations * validation + watching


class Messages(Console):
    """Standard error. Work goes on if its pipe closes, its terminal hangs up or its disk fills."""

    def __init__(self, visible: bool) -> None:
        super().__init__(stderr=True, quiet=not visible, markup=False, highlight=False, emoji=False)

    def say(self, text: str, alarm: bool = False) -> None:
        try:
            self.print(text, style="bold red" if alarm else None, soft_wrap=True)
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        # Or what is left in the stream's buffer fails again, as Python exits.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


class Display:
    """Lines that stay, over a bar with images a second, accuracies and the time left."""

    def __init__(self, visible: bool) -> None:
        self._console = Messages(visible)
        columns = (
            TextColumn("{task.description}"),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[status]}"),
        )
        hidden = not (visible and self._console.is_terminal)
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=hidden, refresh_per_second=4
        )
        self._task = self._bar.add_task("starting", total=None, status="")
        self._on_its_way: tuple[torch.cuda.Event, Tensor] | None = None
        self._last_look: tuple[int, float] | None = None

    def say(self, text: str, alarm: bool = False) -> None:
        self._console.say(text, alarm)

    @contextlib.contextmanager
    def showing(self, pace: Pace) -> Iterator[None]:
        self.pace = pace
        self._bar.update(self._task, total=pace.steps)
        with self._bar:
            yield

    def begin(self, description: str, batch_size: int = 0) -> None:
        self._batch_size = batch_size
        self._on_its_way = self._last_look = None
        self._bar.update(self._task, description=description)

    def stepped(self, steps: int, epochs_done: int, metrics: Metrics) -> None:
        if metrics.sums.is_cuda and steps % _GPU_STEPS_BETWEEN_LOOKS:
            return
        if (means := self._look(metrics)) is None:
            return
        now = time.perf_counter()
        if self._last_look is not None:
            self.pace.add_steps(steps - self._last_look[0], now - self._last_look[1])
        self._last_look = steps, now
        status = training_summary(dict(zip(metrics.names, means.tolist(), strict=True)))
        if (step := self.pace.step_seconds) and (
            left := self.pace.seconds_left(steps, epochs_done)
        ) is not None:
            status = f"{self._batch_size / step:,.0f} img/s  {status}  {clock(left)} left"
        self._bar.update(self._task, completed=steps, status=status)

    def _look(self, metrics: Metrics) -> Tensor | None:
        """On a GPU, the means as of the previous look: the device has more steps queued, and never idles."""
        if not metrics.sums.is_cuda:
            return metrics.means()
        means = metrics.means().to("cpu", non_blocking=True)
        earlier, self._on_its_way = self._on_its_way, (torch.cuda.current_stream().record_event(), means)
        if earlier is None:
            return None
        earlier[0].synchronize()
        return earlier[1]


def training_summary(means: dict[str, float]) -> str:
    if "reference_accuracy" not in means:
        return f"acc {means['accuracy']:.1f}"
    # Not "clean": some methods take the first at the attack's random start.
    return f"acc {means['reference_accuracy']:.1f} before the attack, {means['accuracy']:.1f} after"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
