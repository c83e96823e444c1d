"""Settings as TOML."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.files import check_version, write_text

FORMAT_VERSION = 1

_MOST_CHARACTERS = 1_000_000
_SLIPS = {
    r"=\s*[\d.]+\s*/": 'Put fractions in quotes: "8/255".',
    r"=\s*(True|False)": "Write true and false in lower case.",
    r'".*\\': "Put a path with backslashes in single quotes.",
    r"=\s*[A-Za-z/~]": "Put text in quotes.",
    r"^[^=]*:": "Write KEY = VALUE.",
}


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"{path} is too long for settings: the limit is {_MOST_CHARACTERS:,} characters.")
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_advice(text, str(error))}") from None
    check_version(path, values.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return with_underscores(values)


def _advice(text: str, error: str) -> str:
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1 if place else -1][:100]
    advice = next((advice for slip, advice in _SLIPS.items() if re.search(slip, line)), "")
    return f" The line is {line!r}. {advice}".rstrip() if line else ""


def read_settings(config: str | Path | None) -> dict[str, Any]:
    """Those of `--config`, which may be a run's own file."""
    values = read_config(Path(config).expanduser()) if config else {}
    return {key: value for key, value in values.items() if key not in ("format_version", "identity")}


def with_underscores(values: Mapping[str, Any]) -> dict[str, Any]:
    """A key may be spelled as its option is."""
    return {key.replace("-", "_"): value for key, value in values.items()}


def write_config(path: Path, values: Mapping[str, Any], identity: Mapping[str, str]) -> None:
    lines = [*_lines({"format_version": FORMAT_VERSION, **values}), "", "[identity]", *_lines(identity)]
    write_text(path, "\n".join(lines) + "\n")


def _lines(values: Mapping[str, Any]) -> list[str]:
    # JSON's finite numbers, booleans, strings and arrays are TOML's too, but for the one control character.
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value is not None
    ]
    return [line.replace("\x7f", "\\u007f") for line in lines]
