"""Errors that the command line shows as one short message, with no traceback."""

import errno
import signal
from collections.abc import Iterator
from contextlib import contextmanager

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_REMEDIES = {
    **dict.fromkeys(NO_ROOM, "Make room on that disk, and run the same command again."),
    **dict.fromkeys(
        (errno.EACCES, errno.EPERM, errno.EROFS), "Change its permissions, or choose another place."
    ),
}
# PyTorch has a type only for its GPU allocator. The CPU's, the driver and cuBLAS raise RuntimeErrors.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc", "_ALLOC_FAILED")


class FastcoreError(Exception):
    """A failure whose message says all that the user needs."""


class InputError(FastcoreError, ValueError):
    """A bad file, option or argument."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return type(error).__name__ == "OutOfMemoryError" or any(w in str(error) for w in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


@contextmanager
def if_memory_runs_out(advice: str) -> Iterator[None]:
    """The error keeps its type, which callers catch, and gains a note. The innermost block's advice wins."""
    try:
        yield
    except Exception as error:
        for cause in filter(is_out_of_memory, _causes(error)):
            if not hasattr(cause, "__notes__"):
                cause.add_note(advice)
        raise


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """For the main thread. After a Ctrl-C, whatever ends the block comes out as a KeyboardInterrupt.

    typer makes a silent exit of it. PyTorch's import swallows it, and then fails on a half-imported NumPy.
    """
    usual, pressed = signal.getsignal(signal.SIGINT), []

    def note(number: int, frame: object) -> None:
        pressed.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, note if usual is signal.default_int_handler else usual)
    try:
        yield
    except BaseException as error:
        if pressed:
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, usual)


def describe(error: BaseException) -> str | None:
    """The cause and what to do about it. None for a bug, which should keep its traceback."""
    causes = list(_causes(error))
    if any(isinstance(cause, KeyboardInterrupt) for cause in causes):
        return "interrupted. The same command goes on from whatever was saved."
    if memory := next(filter(is_out_of_memory, causes), None):
        advice = getattr(memory, "__notes__", ["Free some, or use a smaller model or fewer images."])
        return f"out of memory. {' '.join(advice)}"
    remedy = next((_REMEDIES.get(cause.errno or 0) for cause in causes if isinstance(cause, OSError)), None)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    elif isinstance(error, FastcoreError | OSError):
        text = str(error)
    else:
        return None
    return f"{text.removesuffix('.')}. {remedy}" if remedy else text


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
