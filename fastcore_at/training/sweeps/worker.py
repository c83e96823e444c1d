"""A worker process: trains and scores the cells that arrive on its input, and reports as lines of JSON."""

import contextlib
import gc
import itertools
import json
import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fastcore_at import heap
from fastcore_at.engine.metrics import Metrics
from fastcore_at.errors import FastcoreError, describe
from fastcore_at.models.names import is_factory
from fastcore_at.reporting.manifest import CHECKPOINTS
from fastcore_at.training.assessment import assess
from fastcore_at.training.folder import Run
from fastcore_at.training.progress import Display
from fastcore_at.training.results import Place, read_result
from fastcore_at.training.run import train
from fastcore_at.training.sweeps.process import SECONDS_TO_SAVE

Send = Callable[..., None]

_SECONDS_BETWEEN_FORECASTS = 1.0


class _Relay(Display):
    """Writes to the cell's log, and passes its alarms and its pace on to the sweep."""

    def __init__(self, send: Send, is_warm: bool) -> None:
        super().__init__(visible=True)
        self._send, self._created, self._sent = send, time.monotonic(), 0.0
        # A process's first cell also pays for imports and tuning, so its start says nothing of the others'.
        self._start_up = None if is_warm else 0.0

    def say(self, text: str, alarm: bool = False) -> None:
        super().say(text, alarm)
        if alarm:
            self._send("alarm", text=text)

    def stepped(self, steps: int, epochs_done: int, metrics: Metrics) -> None:
        super().stepped(steps, epochs_done, metrics)
        now = time.monotonic()
        self._start_up = now - self._created if self._start_up is None else self._start_up
        if now - self._sent >= _SECONDS_BETWEEN_FORECASTS and (whole := self.pace.seconds_left(0, 0)):
            left, self._sent = self.pace.seconds_left(steps, epochs_done), now
            self._send("pace", whole=whole, left=left, start_up=self._start_up, share=steps / self.pace.steps)


class _Warnings(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__(logging.WARNING)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)
        self._send("warning", text=record.getMessage())


def run_cell(order: dict[str, Any], device: str, send: Send, is_warm: bool) -> None:
    run = train(**order["settings"], device=device, progress=_Relay(send, is_warm))
    send("trained")
    files, model = order["evaluations"], run.config["model"]
    best, last = run.best, run.last
    for checkpoint in (name for name in CHECKPOINTS if name not in files):
        started, seconds = time.monotonic(), None
        if checkpoint == "last" and (best.epoch, best.weights) == (last.epoch, last.weights):
            report = _as_last(run, run.path / files["best"])
        else:
            named = {"model": model} if is_factory(model) else {}
            report = assess(run.path, **order["scoring"], checkpoint=checkpoint, device=device, **named)
            seconds = time.monotonic() - started
        files[checkpoint] = str(Path(report["stored"]).relative_to(run.path))
        send(
            "scored",
            checkpoint=checkpoint,
            file=files[checkpoint],
            seconds=seconds,
            scores=report["accuracy"],
        )


def _as_last(run: Run, of_best: Path) -> dict[str, Any]:
    """Stores what `eval` would, without attacking the same weights a second time."""
    place = Place(of_best.parent, of_best.stem.replace("best", "last", 1))
    own = {"checkpoint": str(run.tensors_path("last")), "stored": str(place.result)}
    report = read_result(of_best) | own | {"split_chose_checkpoint": False}
    place.finish(report)
    return report


def _stop(number: int, frame: object) -> None:
    """By an exception, so that an evaluation saves its progress. No second signal may interrupt that."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _listen(descriptor: int, orders: "queue.SimpleQueue[dict[str, Any]]") -> None:
    """The input closes when the sweep ends, in whatever way, so a worker never outlives it for long."""
    with open(descriptor, encoding="utf-8") as lines:
        for line in lines:
            orders.put(json.loads(line))
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(device: str, orders_from: int, events_to: int) -> None:
    def send(event: str, **facts: Any) -> None:
        try:
            os.write(events_to, json.dumps({"event": event, **facts}).encode() + b"\n")
        except BrokenPipeError:
            # The sweep has died. `_listen` is about to stop this process, at a point where it can save.
            return

    heap.tune()
    signal.signal(signal.SIGTERM, _stop)
    orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(orders_from, orders), daemon=True).start()
    logging.getLogger("fastcore_at").addHandler(_Warnings(send))
    # A device that does not work shows here, and not as the failure of every cell in turn.
    torch.zeros(1, device=device).item()
    send("ready")
    for count in itertools.count():
        order = orders.get()
        try:
            with Path(order["log"]).open("ab") as log:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log.fileno(), stream.fileno())
            run_cell(order, device, send, is_warm=count > 0)
        except Exception as error:
            words = describe(error)
            # The log may be on the disk that is full.
            with contextlib.suppress(OSError):
                sys.stderr.write(f"error: {words}\n" if words else traceback.format_exc())
            # A CUDA error spoils all that the process does afterwards.
            reusable = isinstance(error, FastcoreError)
            send("failed", error=words or f"{type(error).__name__}: {error}", reusable=reusable)
        else:
            send("done")
        gc.collect()
        torch.cuda.empty_cache()
