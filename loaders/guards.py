"""What every reader refuses in the same words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from fastcore_at.errors import InputError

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
    except (InputError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise InputError(f"it is damaged, or is not {expected} ({error})") from error


def is_small(size: int) -> bool:
    """Whether a set of this many decoded bytes is simply read whole."""
    return size <= SMALL_SET


def memory_limit() -> int:
    """Half of the machine's memory, because holding samples out copies the set."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def check_fits_in_memory(size: int) -> None:
    if size > memory_limit():
        raise InputError(
            f"too large for memory: it needs {size / GIB:,.1f} GiB, and the limit is half of this "
            f"machine's memory, {memory_limit() / GIB:,.1f} GiB. Use fewer or smaller images."
        )
