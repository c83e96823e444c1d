"""A sweep's folder: its locks, and the names and state of its cells."""

import contextlib
import fcntl
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.reporting.manifest import CHECKPOINTS, Cell
from fastcore_at.training.folder import Run

_LONGEST_NAME = 48


def check_usable(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. A sweep needs a folder.")
    if Run(folder).metrics_path.exists():
        raise InputError(f"{folder} holds a single run. Choose another --out.")


@contextlib.contextmanager
def locked(folder: Path, say: Callable[[str], None]) -> Iterator[int]:
    """Yields a descriptor for the workers to inherit. Its lock lasts until the last of them has ended."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".sweep.lock").open("a") as own, (folder / ".workers.lock").open("a") as shared:
        try:
            fcntl.flock(own, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another sweep is running in {folder}. Stop it, or choose another --out."
            ) from None
        try:
            fcntl.flock(shared, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for the workers of a killed sweep to save.")
            fcntl.flock(shared, fcntl.LOCK_EX)
        yield shared.fileno()


def cell_name(label: str, seed: int, taken: Collection[str]) -> str:
    stem = re.sub(r"[^\w.]+", "-", label.lower())[:_LONGEST_NAME].strip("-.") or "row"
    names = (f"{stem}{f'-{count}' * (count > 1)}-seed{seed}" for count in itertools.count(1))
    return next(name for name in names if name not in taken)


def log_path(folder: Path, cell: Cell) -> Path:
    return folder / "logs" / f"{cell.folder}.log"


def has_started(folder: Path, cell: Cell) -> bool:
    return Run(folder / cell.folder).config_path.exists()


def refresh(folder: Path, cell: Cell) -> None:
    """Believe the manifest only as far as the files are still there."""
    found = cell.evaluations.items()
    cell.evaluations = {name: file for name, file in found if (folder / cell.folder / file).is_file()}
    if cell.status == "done" and len(cell.evaluations) < len(CHECKPOINTS):
        cell.status = "pending"
