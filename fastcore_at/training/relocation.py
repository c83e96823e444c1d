"""Finds a run's data again once the project's folder has moved. A config holds absolute paths only."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.loaders import open_source
from fastcore_at.training.folder import Run


def has_gone(source: str) -> bool:
    return Path(source).is_absolute() and not Path(source).exists()


def moved_error(source: str) -> InputError:
    return InputError(
        f"This run's data has moved: {source} is gone, and the same images are not near the run or the "
        "working folder. Pass --data to eval, or put it back."
    )


def locate(source: str, run: Run, config: dict[str, Any]) -> str:
    """Where one of the run's sources is now. The training images' content proves where the folder went."""
    if not has_gone(source):
        return source
    training = Path(config["data"])
    for old, new in _moves(training, run) if has_gone(config["data"]) else ():
        if Path(source).is_relative_to(old) and (found := new / Path(source).relative_to(old)).exists():
            with contextlib.suppress(InputError):
                images = open_source(new / training.relative_to(old), image_size=config["image_size"] or None)
                if images.fingerprint() == config["identity"]["data"]:
                    return str(found)
    raise moved_error(source)


def _moves(path: Path, run: Run) -> Iterator[tuple[Path, Path]]:
    """Pairs of a folder that held `path`, and one that it may have become."""
    homes = dict.fromkeys([*run.path.resolve().parents, Path.cwd()])
    return ((old, new) for new in homes for old in path.parents if (new / path.relative_to(old)).exists())
