"""A run's folder: its files, its lock, and the rule that one folder holds one run."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import filelock

from fastcore_at.errors import InputError
from fastcore_at.files import parsing, remove_leftovers, require, write_text
from fastcore_at.models.checkpoint import Card, read_checkpoint, read_tensors
from fastcore_at.options import option_types
from fastcore_at.reporting.manifest import MANIFEST
from fastcore_at.training.config_file import FORMAT_VERSION, read_config
from fastcore_at.training.presets import PRESETS
from fastcore_at.training.settings import INCIDENTAL, Settings

_REMEDY = "Put back a copy, or delete it: the run's `train` command restores it from resume.safetensors."
# The model's hash is the file's last line, so a cut shows wherever it is.
_IN_EVERY_CONFIG = {
    **dict.fromkeys(("method", "model", "data", "val_data", "test_data", "select_on"), str),
    **dict.fromkeys(("seed", "epochs", "image_size"), int),
    "preset": Literal[*PRESETS],
    "eps": float | None,
    "norm": str | None,
    "identity": {"data": str, "model": str},
}
_NUMBERS = dict[str, float | None]
_IN_EVERY_ROW = {
    **{"epoch": int, "seconds": float, "train": _NUMBERS, "attack_success_rate": float},
    **{"hardware": str | None, "peak_memory": float | None, "start_up_seconds": float | None},
}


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
    def tensor_files(self) -> list[Path]:
        return [self.tensors_path(name) for name in ("best", "last", "resume")]

    @property
    def files(self) -> list[Path]:
        return [self.config_path, self.metrics_path, *self.tensor_files]

    @property
    def config(self) -> dict[str, Any]:
        if not self.config_path.exists():
            raise InputError(f"{self.path} has no config.toml, so it is not a run.")
        with parsing(self.config_path, "a run's config", _REMEDY):
            return _checked(read_config(self.config_path))

    @property
    def history(self) -> list[dict[str, Any]]:
        """One row for each finished epoch."""
        with parsing(self.metrics_path, "a run's log", _REMEDY):
            return checked_rows(list(map(json.loads, self.metrics_path.read_bytes().splitlines())))

    @property
    def best(self) -> Card:
        return read_checkpoint(self.tensors_path("best"), facts_only=True)[1]

    @property
    def last(self) -> Card:
        return read_checkpoint(self.tensors_path("last"), facts_only=True)[1]


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    require(config, _IN_EVERY_CONFIG)
    require(config, {key: kind for key, kind in option_types(Settings).items() if key in config})
    return config


def checked_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Raises what `parsing` catches, unless these are a run's."""
    for row in rows:
        require(row, _IN_EVERY_ROW)
        scores = row.get("validation", {})
        require([row.get("watch", {}), scores.get("live", {}), scores.get("average", {})], list[_NUMBERS])
        require(row.get("method", {}), dict)
        if scores:
            require(scores, {"split": str, "samples": int, "balanced": bool})
            for kind in scores.keys() & {"live", "average"}:
                require(scores[kind], {"clean": float, "pgd-10": float})
    return rows


def stored_config(run: Run) -> dict[str, Any] | None:
    """The settings that the folder is tied to. A run that ended before it had saved anything ties none."""
    if run.path.exists() and not run.path.is_dir():
        raise InputError(f"{run.path} is a file. A run needs a folder.")
    if (run.path / MANIFEST).exists():
        raise InputError(f"{run.path} holds a sweep. Choose another --out.")
    found, resume = [path for path in run.files if path.exists()], run.tensors_path("resume")
    if run.config_path in found and any(path in found for path in run.tensor_files):
        return run.config
    if resume in found and (config := read_tensors(resume, facts_only=True)[1].get("config")):
        with parsing(resume, "a run's state", "Put back a copy, or delete it."):
            return _checked(config)
    if run.config_path in found and "identity" in read_config(run.config_path):
        return run.config if run.metrics_path in found and run.history else None
    if found:
        raise InputError(
            f"{run.path} is not a run: training would overwrite its {found[0].name}. Choose another --out."
        )
    return None


def as_stored(values: Mapping[str, Any], identity: Mapping[str, str]) -> dict[str, Any]:
    """What config.toml gives back. TOML has no None, and no tuple."""
    known = {key: value for key, value in values.items() if value is not None}
    return json.loads(json.dumps({"format_version": FORMAT_VERSION, **known, "identity": identity}))


def differences(stored: Mapping[str, Any], now: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """A setting that the stored config lacks is newer than it, and counts as its entry in `defaults`."""
    was = json.loads(json.dumps({key: defaults.get(key) for key in now}, default=str)) | stored
    changes = [
        f"{key} ({was[key]} there, {now.get(key)} now)"
        for key in was
        if key not in (*INCIDENTAL, "identity") and was[key] != now.get(key)
    ]
    before, after = stored["identity"], now["identity"]
    # Like a setting, the factory's hash may be newer than the run.
    before = {"factory": after.get("factory")} | before
    return changes + [f"the content of {key}" for key in after | before if before.get(key) != after.get(key)]


def check_same_run(run: Run, config: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    if (stored := stored_config(run)) and (changes := differences(stored, config, defaults)):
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
        raise InputError(
            f"Another process is training in {run.path}. Stop it, or choose another --out."
        ) from None
    with lock:
        for path in run.files:
            remove_leftovers(path)
        yield


def write_history(run: Run, rows: Sequence[Mapping[str, Any]]) -> None:
    """Leaves the file alone if it holds these rows already."""
    text = "".join(json.dumps({"format_version": FORMAT_VERSION, **row}) + "\n" for row in rows)
    path = run.metrics_path
    if not (path.is_file() and path.stat().st_size == len(text) and path.read_bytes() == text.encode()):
        write_text(path, text)


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
