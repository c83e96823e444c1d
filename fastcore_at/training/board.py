"""Copies the numbers of each epoch's row to TensorBoard."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.training.folder import Run

_NOT_CURVES = ("format_version", "epoch", "samples", "balanced")


class Board:
    """Does nothing unless `wanted`."""

    def __init__(self, run: Run, wanted: bool) -> None:
        self._folder, self._wanted = run.path / "tensorboard", wanted
        self._writer: Any = None

    @contextlib.contextmanager
    def opened(self, earlier: Sequence[Mapping[str, Any]]) -> Iterator[None]:
        if not self._wanted:
            yield
            return
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError("tensorboard=true needs TensorBoard: pip install tensorboard") from None
        # All is written anew: a killed run logged epochs that it now repeats, or logging was off until now.
        with SummaryWriter(str(self._folder), purge_step=0) as self._writer:
            for row in earlier:
                self.add(row)
            yield

    def add(self, row: Mapping[str, Any]) -> None:
        if self._writer is not None:
            for tag, value in _numbers(row):
                self._writer.add_scalar(tag, value, row["epoch"])
            self._writer.flush()


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key not in _NOT_CURVES:
            yield f"{prefix}{key}", float(value)
