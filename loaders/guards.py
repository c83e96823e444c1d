"""What every reader refuses in the same words."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.files import MOST_TEXT_BYTES
from fastcore_at.loaders.machine import memory_limit

GIB = 1 << 30
# Fixed, not a share of memory, so that a set has the same fingerprint on every machine.
SMALL_SET = 4 * GIB


class NamedInputError(InputError):
    """An input error that already says which file or source it is about."""


@contextmanager
def naming(name: object) -> Iterator[None]:
    """Report the block's failures as `name: cause`, so that the code inside need only state causes."""
    try:
        yield
    except NamedInputError:
        raise
    except InputError as error:
        raise NamedInputError(f"{name}: {error}") from error
    except OSError as error:
        raise NamedInputError(f"{name}: {error.strerror or error}") from error


@contextmanager
def damaged_unless(expected: str) -> Iterator[None]:
    """For other people's parsers, which raise almost anything on a damaged file."""
    try:
        yield
    except (InputError, FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"it is damaged, or is not {expected} ({error})") from error


def is_small(size: int) -> bool:
    """Whether a set of this many decoded bytes is simply read whole."""
    return size <= SMALL_SET


def fits_in_memory(size: int) -> bool:
    return size <= memory_limit()


def check_fits_in_memory(size: int) -> None:
    if not fits_in_memory(size):
        raise InputError(
            f"too large for memory: it needs {amount(size)}, and the limit is {amount(memory_limit())}, "
            "half of this machine's or container's memory. Use fewer or smaller images."
        )


def check_bytes(size: int, most: int = MOST_TEXT_BYTES) -> None:
    if size > most:
        raise InputError(f"it holds {amount(size)}, and the limit for such a file is {amount(most)}")


def read_file(path: str | Path, most: int | None = None) -> bytes:
    """A whole file of at most `most` bytes, or else one that fits in memory."""
    status = os.stat(path)  # noqa: PTH116  A Path for each of a million files is slow.
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is a pipe, a device or a folder, not a file")
    if most is None:
        check_fits_in_memory(status.st_size)
    else:
        check_bytes(status.st_size, most)
    with open(path, "rb", buffering=0) as stream:  # noqa: PTH123
        return stream.read()


def amount(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.2f} MiB"
