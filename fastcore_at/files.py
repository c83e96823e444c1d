"""Atomic writes and format versions, for every file that we store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastcore_at.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is removed if not."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def check_version(path: Path, found: object, newest: int) -> None:
    if type(found) is not int or not 1 <= found <= newest:
        raise InputError(
            f"{path} has format version {found}, and this release reads up to {newest}. Upgrade it."
        )
