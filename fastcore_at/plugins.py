"""Finds the user's own code from a name like `MODULE:ATTRIBUTE`."""

import hashlib
import inspect
import pkgutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from fastcore_at.errors import InputError


def import_named(name: str) -> Any:
    """Import as `python -m` would, with the working folder on the path."""
    if "" not in sys.path:
        sys.path.append("")
    module, _, attribute = name.partition(":")
    try:
        return pkgutil.resolve_name(f"{module.removesuffix('.py')}:{attribute}")
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {name}: {error}") from error


def local_source(name: str) -> Path | None:
    """The file under the working folder that holds the module of `name`, found without importing it."""
    parts = name.partition(":")[0].removesuffix(".py").split(".")
    if not all(part.isidentifier() for part in parts):
        return None
    base = Path.cwd().joinpath(*parts)
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_installed(file: Path) -> bool:
    """Whether it belongs to Python or to an installed package, and so is not the user's own."""
    in_packages = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(in_packages) or file.is_relative_to(sysconfig.get_path("stdlib"))


def function_of(member: Any) -> Any:
    """What a class's member calls, under any property or decorator."""
    return inspect.unwrap(getattr(member, "fget", getattr(member, "__func__", member)))
