"""Copies the numbers of each epoch's row to TensorBoard."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.training.folder import Run

_NOT_CURVES = ("format_version", "epoch", "samples", "balanced")


class Board:
    """Does nothing unless `wanted`."""

    def __init__(self, run: Run, wanted: bool) -> None:
        self._folder, self._wanted = run.path / "tensorboard", wanted
        self._write: Callable[..., None] | None = None

    @contextlib.contextmanager
    def opened(self, earlier: Sequence[Mapping[str, Any]]) -> Iterator[None]:
        if not self._wanted:
            yield
            return
        try:
            # Not SummaryWriter: on a full disk its thread dies with a traceback.
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
            from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
        except ImportError:
            raise InputError("tensorboard=true needs TensorBoard: pip install tensorboard") from None
        self._folder.mkdir(exist_ok=True)
        with (self._folder / f"events.out.tfevents.{time.time():.6f}").open("wb") as file:
            records = RecordWriter(file)

            def write(**fields: Any) -> None:
                records.write(Event(wall_time=time.time(), **fields).SerializeToString())
                file.flush()

            self._write = write
            write(file_version="brain.Event:2")
            # All is logged anew: a killed run logged epochs that it now repeats, or logging was off till now.
            write(step=0, session_log=SessionLog(status=SessionLog.START))
            for row in earlier:
                self.add(row)
            yield

    def add(self, row: Mapping[str, Any]) -> None:
        if self._write is not None:
            values = [{"tag": tag, "simple_value": value} for tag, value in _numbers(row)]
            self._write(step=row["epoch"], summary={"value": values})


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key not in _NOT_CURVES:
            yield f"{prefix}{key}", float(value)
