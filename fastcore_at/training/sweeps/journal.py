"""Takes in what the workers report: keeps the manifest up to date, and shows how the sweep is going."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.live import Live
from rich.text import Text

from fastcore_at.reporting.manifest import Manifest, write_manifest
from fastcore_at.training.progress import Messages, clock
from fastcore_at.training.sweeps.estimate import Estimate
from fastcore_at.training.sweeps.folder import log_path
from fastcore_at.training.sweeps.plan import Task


@contextlib.contextmanager
def warning_once() -> Iterator[set[str]]:
    """Planning opens the data for each cell, and would repeat its warnings. Yields those given so far."""
    logger, warned = logging.getLogger("fastcore_at"), set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(warned)
        warned.add(record.getMessage())
        return len(warned) > count

    logger.addFilter(is_new)
    try:
        yield warned
    finally:
        logger.removeFilter(is_new)


class Journal:
    def __init__(
        self, folder: Path, manifest: Manifest, tasks: Sequence[Task], console: Messages, warned: set[str]
    ) -> None:
        self._folder, self._manifest, self._tasks, self._console = folder, manifest, tasks, console
        self.say = console.say
        self._estimate = Estimate(tasks, manifest.scoring)
        self._live = Live(console=console, transient=True, auto_refresh=False)
        self._running: dict[Task, tuple[str, float]] = {}
        self._stages: dict[Task, str] = {}
        self._warnings = warned
        self._has_forecast = False

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        with self._live if self._console.is_terminal else contextlib.nullcontext():
            yield

    def begin(self, task: Task, device: str) -> dict[str, Any]:
        """Returns the order for its worker."""
        self._running[task], self._stages[task] = (device, time.monotonic()), "starting"
        self.say(f"{task}: started on {device}")
        folder = self._folder.absolute()
        return {
            "settings": {**task.row.settings, "seed": task.cell.seed, "out": str(folder / task.cell.folder)},
            "scoring": dataclasses.asdict(self._manifest.scoring),
            "evaluations": task.cell.evaluations,
            "log": str(log_path(folder, task.cell)),
        }

    def note(self, task: Task, event: dict[str, Any]) -> None:
        match event["event"]:
            case "pace":
                self._estimate.paced(task, event["whole"], event["left"], event["start_up"])
                self._stages[task] = f"training, {event['share']:.0%}"
            case "trained":
                self._estimate.trained(task)
                self._stages[task] = "scoring"
            case "scored":
                self._estimate.scored(task, event["seconds"])
                task.cell.evaluations[event["checkpoint"]] = event["file"]
                write_manifest(self._folder, self._manifest)
                scores = " ".join(f"{name} {score:.2f}" for name, score in event["scores"].items())
                self.say(f"{task}: {event['checkpoint']}: {scores}")
            case "alarm":
                self.say(f"{task}: {event['text']}", alarm=True)
            case "warning" if event["text"] not in self._warnings:
                self._warnings.add(event["text"])
                self.say(f"{task}: {event['text']}")

    def end(self, task: Task, error: str | None, workers: int) -> None:
        cell, (_, started) = task.cell, self._running.pop(task)
        cell.status, cell.error = ("done", "") if error is None else ("failed", error.strip().split("\n")[0])
        write_manifest(self._folder, self._manifest)
        count = f"[{len(self._tasks) - len(self._left())}/{len(self._tasks)}]"
        if error is not None:
            self.say(f"{count} {task} FAILED: {cell.error} See {log_path(self._folder, cell)}", alarm=True)
            return
        left = self._estimate.seconds_left(self._left(), workers)
        forecast = f"; about {clock(left)} left" if left else ""
        self.say(f"{count} {task}: done in {clock(time.monotonic() - started)}{forecast}")

    def tick(self, workers: int) -> None:
        left = self._estimate.seconds_left(tasks := self._left(), workers)
        if left is not None and not self._has_forecast:
            self._has_forecast = True
            self.say(f"Estimated total time, from the pace so far: about {clock(left)}.")
        if self._live.is_started:
            lines = [f"{device}  {task}: {self._stages[task]}" for task, (device, _) in self._running.items()]
            lines.append(f"cells to go: {len(tasks)}" + (f", about {clock(left)}" if left else ""))
            self._live.update(Text("\n".join(lines)), refresh=True)

    def _left(self) -> list[Task]:
        return [task for task in self._tasks if task.cell.status == "pending"]
