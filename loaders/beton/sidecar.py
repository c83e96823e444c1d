"""NAME.beton.json: what a .beton file cannot say about itself."""

import json
from pathlib import Path
from typing import NamedTuple

from fastcore_at.errors import InputError
from fastcore_at.files import write_text
from fastcore_at.loaders.guards import naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.kinds import KNOWN_SETS

FORMAT_VERSION = 1


class Sidecar(NamedTuple):
    fingerprint: str
    class_names: tuple[str, ...] | None
    kind: str | None


def sidecar_path(beton: Path) -> Path:
    return beton.with_name(f"{beton.name}.json")


def write_sidecar(beton: Path, data: ImageSet) -> None:
    sidecar = Sidecar(data.fingerprint(), data.class_names, data.kind)
    content = {"format_version": FORMAT_VERSION, **sidecar._asdict()}
    write_text(sidecar_path(beton), json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_sidecar(beton: Path) -> Sidecar | None:
    path = sidecar_path(beton)
    if not path.is_file():
        return None
    with naming(path):
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON ({error}). Delete it, or pack again.") from error
        if not isinstance(content, dict) or content.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"it is not a sidecar of format version {FORMAT_VERSION}. Delete it, or pack again."
            )
        names, kind = content.get("class_names"), content.get("kind")
        if names is not None and not (isinstance(names, list) and all(isinstance(n, str) for n in names)):
            raise InputError("class_names must be a list of strings, or null")
        if kind not in (None, *KNOWN_SETS):
            raise InputError(f"kind must be null or one of {', '.join(KNOWN_SETS)}, not {kind!r}")
        return Sidecar(str(content.get("fingerprint")), None if names is None else tuple(names), kind)
