"""A run's folder: its files, its lock, and the rule that one folder holds one run."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from fastcore_at.errors import InputError
from fastcore_at.files import write_text
from fastcore_at.models.checkpoint import Card, read_checkpoint
from fastcore_at.reporting.manifest import MANIFEST
from fastcore_at.training.config_file import FORMAT_VERSION, read_config
from fastcore_at.training.settings import INCIDENTAL


@dataclass(frozen=True)
class Run:
    """What `train` returns. It stands for its folder wherever a path is wanted."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def config_path(self) -> Path:
        return self.path / "config.toml"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    def tensors_path(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    @property
    def config(self) -> dict[str, Any]:
        return read_config(self.config_path)

    @property
    def history(self) -> list[dict[str, Any]]:
        """One row for each finished epoch."""
        return [json.loads(line) for line in self.metrics_path.read_text(encoding="utf-8").splitlines()]

    @property
    def best(self) -> Card:
        return read_checkpoint(self.tensors_path("best"), facts_only=True)[1]

    @property
    def last(self) -> Card:
        return read_checkpoint(self.tensors_path("last"), facts_only=True)[1]


def stored_config(run: Run) -> dict[str, Any] | None:
    """The settings of the run that is already in the folder, if there is one."""
    if run.path.exists() and not run.path.is_dir():
        raise InputError(f"{run.path} is a file. A run needs a folder.")
    if (run.path / MANIFEST).exists():
        raise InputError(f"{run.path} holds a sweep. Choose another --out.")
    if run.config_path.exists() and "identity" in (config := run.config):
        return config
    for path in (run.config_path, run.metrics_path, *map(run.tensors_path, ("best", "last", "resume"))):
        if path.exists():
            raise InputError(f"{run.path} is not a run, and training would overwrite its {path.name}.")
    return None


def check_same_run(
    run: Run, values: Mapping[str, Any], identity: Mapping[str, str], defaults: Mapping[str, Any]
) -> None:
    """A setting that the stored run lacks is newer than it, and counts as its entry in `defaults`."""
    if (stored := stored_config(run)) is None:
        return
    now = json.loads(json.dumps({"format_version": FORMAT_VERSION, **values}))
    was = stored.pop("identity")
    # TOML has no None, so a key that is None now may have been left out for that reason.
    added = [key for key in now if key not in stored and now[key] is not None]
    stored |= json.loads(json.dumps({key: defaults.get(key) for key in added}, default=str))
    changes = [
        f"{key} ({stored.get(key)} there, {now.get(key)} now)"
        for key in now | stored
        if key not in INCIDENTAL and stored.get(key) != now.get(key)
    ]
    changes += [f"the content of {key}" for key in {**identity, **was} if was.get(key) != identity.get(key)]
    if changes:
        raise InputError(
            f"{run.path} holds a run with other settings: {'; '.join(changes)}. Choose another --out."
        )


@contextlib.contextmanager
def locked(run: Run) -> Iterator[None]:
    """The system drops the lock when its process dies, so a dead run never blocks."""
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run.path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is training in {run.path}.") from None
    with lock:
        for leftover in run.path.glob(".*.safetensors.*.partial"):
            leftover.unlink()
        yield


def write_history(run: Run, rows: Sequence[Mapping[str, Any]]) -> None:
    write_text(
        run.metrics_path,
        "".join(json.dumps({"format_version": FORMAT_VERSION, **row}) + "\n" for row in rows),
    )


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
