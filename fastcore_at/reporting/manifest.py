"""`sweep.json`: a sweep's rows and cells, how they are scored, and how far each has come."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fastcore_at.files import check_version, parsing, require, write_text

FORMAT_VERSION = 1
MANIFEST = "sweep.json"
CHECKPOINTS = ("best", "last")


@dataclass(frozen=True)
class Scoring:
    """What `eval` is given, for every cell."""

    attacks: list[str]
    eps: float
    norm: str = "linf"
    samples: int | None = None
    step_size: float | None = None


@dataclass(frozen=True)
class Published:
    """Percentages by attack, on the whole test set."""

    source: str
    eps: float = 8 / 255
    norm: str = "linf"
    best: dict[str, float] = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)
    spread: dict[str, float] = field(default_factory=dict)
    """Sample standard deviations over seeds."""
    time: float | None = None
    """Relative to FGSM-RS."""
    minutes: float | None = None
    memory_gib: float | None = None


@dataclass
class Cell:
    seed: int
    folder: str
    status: Literal["pending", "done", "failed"] = "pending"
    error: str = ""
    evaluations: dict[str, str] = field(default_factory=dict)
    """By checkpoint, the file of its scores, relative to the cell's folder."""


@dataclass
class Row:
    label: str
    method: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Keywords for `train`, but for the seed."""
    varied: dict[str, str] = field(default_factory=dict)
    guesses: list[str] = field(default_factory=list)
    missing: str = ""
    """Why the row cannot be run."""
    published: Published | None = None
    departures: list[str] = field(default_factory=list)
    """What differs from the recipe. If anything does, `published` is not comparable."""
    cells: list[Cell] = field(default_factory=list)


@dataclass
class Manifest:
    scoring: Scoring
    rows: list[Row]
    title: str = ""
    recipe: str = ""
    notes: list[str] = field(default_factory=list)


def read_manifest(folder: Path) -> Manifest | None:
    if not (path := folder / MANIFEST).exists():
        return None
    with parsing(path, "a sweep's manifest", "Delete it and run the sweep again: finished runs are kept."):
        stored = json.loads(path.read_text(encoding="utf-8"))
        check_version(path, stored.pop("format_version"), FORMAT_VERSION)
        rows = [_row(row) for row in stored["rows"]]
        manifest = Manifest(**stored | {"scoring": Scoring(**stored["scoring"]), "rows": rows})
        require(manifest, Manifest)
    return manifest


def _row(stored: dict[str, Any]) -> Row:
    cells = [Cell(**cell) for cell in stored["cells"]]
    # A sweep from elsewhere must not lead outside its own folder.
    for name in (name for cell in cells for name in (cell.folder, *cell.evaluations.values())):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(name)
    published = Published(**stored["published"]) if stored["published"] else None
    return dataclasses.replace(Row(**stored), published=published, cells=cells)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    write_text(folder / MANIFEST, json.dumps(stored, indent=1) + "\n")
