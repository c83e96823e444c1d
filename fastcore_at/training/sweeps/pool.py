"""Hands cells to one worker for each device, replaces workers that die, and stops them all at a signal."""

import select
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from fastcore_at.errors import FastcoreError
from fastcore_at.training.interrupts import Stopped, deferred_signals
from fastcore_at.training.sweeps.devices import Slot
from fastcore_at.training.sweeps.journal import Journal
from fastcore_at.training.sweeps.plan import Task
from fastcore_at.training.sweeps.process import SECONDS_TO_SAVE, Worker

_SECONDS_BETWEEN_LOOKS = 0.25


class Pool:
    def __init__(self, tasks: Sequence[Task], journal: Journal, lock: int, log: Path) -> None:
        self._waiting, self._journal, self._lock, self._log = deque(tasks), journal, lock, log
        self._workers: dict[Worker, Task | None] = {}

    def run(self, slots: Sequence[Slot]) -> None:
        with deferred_signals(self._journal.say) as signals, self._journal.showing():
            try:
                try:
                    for slot in slots[: len(self._waiting)]:
                        self._hire(slot)
                    while self._workers and not signals:
                        self._look(signals)
                finally:
                    self._let_save()
            finally:
                for worker in self._workers:
                    worker.close()
            if signals:
                raise Stopped("Stopped and saved.", "The same command resumes the sweep.")
        if self._waiting:
            raise FastcoreError(f"No worker could start. See {self._log}")

    def _hire(self, slot: Slot) -> None:
        self._workers[Worker(slot, self._lock, self._log)] = None

    def _dismiss(self, worker: Worker) -> None:
        del self._workers[worker]
        worker.close()

    def _look(self, signals: list[int]) -> None:
        select.select(self._workers, [], [], _SECONDS_BETWEEN_LOOKS)
        for worker in list(self._workers):
            # Before its events are read, so that a worker's last words are not missed.
            ending = worker.ending()
            spoilt = self._hear(worker)
            # A scheduler signals all processes at once, and that is no cell's failure.
            if signals:
                return
            if ending or spoilt:
                self._replace(worker, ending)
            elif worker.ready and self._workers[worker] is None:
                self._employ(worker)
        self._journal.tick(max(len(self._workers), 1))

    def _hear(self, worker: Worker) -> bool:
        """Whether the worker says that it is unfit for another cell."""
        spoilt = False
        for event in worker.events():
            if event["event"] == "ready":
                worker.ready = True
            elif (task := self._workers[worker]) is None:
                continue
            elif event["event"] in ("done", "failed"):
                self._journal.end(task, event.get("error"), len(self._workers))
                self._workers[worker], spoilt = None, not event.get("reusable", True)
            else:
                self._journal.note(task, event)
        return spoilt

    def _employ(self, worker: Worker) -> None:
        if not self._waiting:
            self._dismiss(worker)
            return
        self._workers[worker] = task = self._waiting.popleft()
        worker.send(self._journal.begin(task, worker.slot.name))

    def _replace(self, worker: Worker, ending: str | None) -> None:
        if task := self._workers[worker]:
            self._journal.end(task, f"Its process {ending}.", len(self._workers))
        self._dismiss(worker)
        if not worker.ready:
            problem = f"{worker.slot.name} is left out: its worker {ending} as it started. See {self._log}"
            self._journal.say(problem, alarm=True)
        elif self._waiting:
            self._hire(worker.slot)

    def _let_save(self) -> None:
        busy = [worker for worker, task in self._workers.items() if task]
        for worker in busy:
            worker.ask_to_stop()
        deadline = time.monotonic() + SECONDS_TO_SAVE
        while not all(worker.ending() for worker in busy) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS / 5)
        for worker in busy:
            self._hear(worker)
