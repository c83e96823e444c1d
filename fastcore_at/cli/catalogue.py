"""The methods and settings as data, since their classes cannot be imported without PyTorch.

`cataloguing` writes the file from those classes, and a test keeps it current.
"""

import functools
import json
from pathlib import Path
from typing import Any

from fastcore_at.options import plain_name, unknown

PATH = Path(__file__).with_suffix(".json")

Entry = dict[str, Any]


@functools.cache
def _read() -> dict[str, Any]:
    return json.loads(PATH.read_bytes())


def choices() -> dict[str, list[str]]:
    """Of the commands' options."""
    return _read()["choices"]


def settings() -> Entry:
    return _read()["settings"]


def methods() -> dict[str, Entry]:
    return {entry["name"]: entry for entry in _read()["methods"]}


def method(name: str) -> Entry:
    if plain_name(name) not in methods():
        raise unknown("method", name, methods())
    return methods()[plain_name(name)]
