"""NAME.beton.json: what a .beton file cannot say about itself."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.files import MOST_TEXT_BYTES
from fastcore_at.loaders.guards import naming, read_file
from fastcore_at.loaders.imageset import Labelled
from fastcore_at.loaders.kinds import KNOWN_SETS

FORMAT_VERSION = 2


class Sidecar(NamedTuple):
    format_version: int
    fingerprint: str
    class_names: tuple[str, ...] | None
    kind: str | None
    groups: np.ndarray | None


def sidecar_path(beton: Path) -> Path:
    return beton.with_name(f"{beton.name}.json")


def sidecar_text(fingerprint: str, data: Labelled) -> str:
    content = Sidecar(FORMAT_VERSION, fingerprint, data.class_names, data.kind, data.groups)._asdict()
    # One key a line, because the lists can be long.
    lines = (
        f'  "{key}": {json.dumps(value, ensure_ascii=False, default=np.ndarray.tolist)}'
        for key, value in content.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_sidecar(beton: Path) -> Sidecar | None:
    path = sidecar_path(beton)
    if not path.is_file():
        return None
    with naming(path):
        text = read_file(path, MOST_TEXT_BYTES)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON ({error}). Delete it, or pack again.") from error
        if not isinstance(content, dict) or content.get("format_version") not in (1, FORMAT_VERSION):
            raise InputError(
                f"it is not a sidecar of format version 1 or {FORMAT_VERSION}. Delete it, or pack again."
            )
        names, kind, groups = (content.get(key) for key in ("class_names", "kind", "groups"))
        if names is not None and not (isinstance(names, list) and all(isinstance(n, str) for n in names)):
            raise InputError("class_names must be a list of strings, or null")
        if kind not in (None, *KNOWN_SETS):
            raise InputError(f"kind must be null or one of {', '.join(KNOWN_SETS)}, not {kind!r}")
        if groups is not None and not (isinstance(groups, list) and all(map(_is_whole, groups))):
            raise InputError("groups must be a list of whole numbers, or null")
        return Sidecar(
            content["format_version"],
            str(content.get("fingerprint")),
            None if names is None else tuple(names),
            kind,
            None if groups is None else np.array(groups, np.int64),
        )


def _is_whole(number: object) -> bool:
    return type(number) is int and abs(number) < 2**63
