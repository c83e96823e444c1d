"""Atomic writes, format versions and checked reads, for every file that we store."""

import dataclasses
import glob
import os
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from fastcore_at.errors import NO_ROOM, InputError
from fastcore_at.options import Rule

MOST_TEXT_BYTES = 64 * 2**20


class UnknownVersion(InputError):
    """The file may well be whole, so it must not be taken for a damaged one."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is removed if not."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    remove_leftovers(path)
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        # A failed write names no file, and a failed open one that the user has never heard of.
        if error.errno in NO_ROOM or error.filename == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_leftovers(path: Path) -> None:
    """What processes left that were killed as they wrote `path`."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        if not Path("/proc", partial.name.split(".")[-2]).exists():
            with suppress(OSError):
                partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def check_version(path: Path, found: object, newest: int) -> None:
    if type(found) is not int or not 1 <= found <= newest:
        raise UnknownVersion(
            f"{path} has format version {found}, and this release reads up to {newest}. Upgrade it."
        )


@contextmanager
def parsing(path: Path, what: str, remedy: str) -> Iterator[None]:
    """For a block that reads a text file of ours, which may have been cut, edited or forged."""
    if path.exists() and not (path.is_file() and path.stat().st_size <= MOST_TEXT_BYTES):
        raise InputError(f"{path} is not a plain file of at most {MOST_TEXT_BYTES >> 20} MiB. {remedy}")
    try:
        yield
    except UnknownVersion:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not {what}, or is cut short. {remedy}") from error


def require(value: object, kind: Any) -> None:
    """Raises TypeError unless a value from JSON or TOML is what the annotation `kind` says."""
    if not _fits(value, kind):
        raise TypeError(f"Not a {kind}")


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return any(_fits(value, choice) for choice in arguments)
    if origin is Annotated:
        return _fits(value, arguments[0]) and all(a.holds(value) for a in arguments if isinstance(a, Rule))
    if origin is Literal:
        return value in arguments
    if origin in (list, tuple):
        return isinstance(value, list | tuple) and all(_fits(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(item, arguments[1]) for item in value.values())
    if isinstance(kind, dict):
        # Kinds by key. A key whose kind allows None may be missing.
        return isinstance(value, dict) and all(_fits(value.get(key), kind[key]) for key in kind)
    if dataclasses.is_dataclass(kind):
        return type(value) is kind and _fits(vars(value), get_type_hints(kind, include_extras=True))
    if kind is float:
        return type(value) in (int, float) and abs(value) <= sys.float_info.max
    return kind is Any or type(value) is kind
