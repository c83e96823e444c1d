"""A flat folder of images whose labels are listed in a text file."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.loaders.folders.files import open_files
from fastcore_at.loaders.folders.walk import images_in, sorting_key
from fastcore_at.loaders.guards import damaged_unless, naming
from fastcore_at.loaders.labels import folded
from fastcore_at.loaders.lazyset import LazySet


def read_columns(table: Path, *names: str) -> list[list[str]]:
    """The named columns of each row. A spreadsheet may have saved the file with another separator."""
    with naming(table), damaged_unless("a table in UTF-8"):
        lines = [line for line in table.read_text(encoding="utf-8-sig").splitlines() if line.strip(' ,;\t"')]
        header, *rows = csv.reader(lines, delimiter=csv.Sniffer().sniff(lines[0], ";,\t").delimiter)
        header = [folded(cell.strip()) for cell in header]
        if missing := [name for name in names if folded(name) not in header]:
            raise InputError(f"its first line names no column {missing[0]}: {lines[0][:80]}")
        places = [header.index(folded(name)) for name in names]
        if short := [row for row in rows if len(row) <= max(places)]:
            raise InputError(f"this row has too few columns: {' '.join(short[0])[:80]}")
        return [[row[place].strip() for place in places] for row in rows]


def open_listed(
    folder: Path,
    table: Path,
    rows: Iterable[tuple[str, str]],
    class_names: tuple[str, ...],
    image_size: int | None,
    kind: str,
) -> LazySet:
    """`rows` pair a file with its class's name. A listed file that is gone is skipped and counted."""
    present = {_key(path): path for path in images_in(folder)}
    with naming(table):
        listed = _labels_by_file(rows, {name: number for number, name in enumerate(class_names)})
        if unlisted := sorted(present.keys() - listed.keys()):
            raise InputError(f"it has no label for {len(unlisted)} images, such as {present[unlisted[0]]}")
    keys = sorted(listed)
    paths = [present.get(key) or str(folder / listed[key][0]) for key in keys]
    return open_files(paths, [listed[key][1] for key in keys], class_names, image_size, lambda _: kind)


def _labels_by_file(
    rows: Iterable[tuple[str, str]], numbers: Mapping[str, int]
) -> dict[str, tuple[str, int]]:
    listed: dict[str, tuple[str, int]] = {}
    for file, name in rows:
        if name not in numbers:
            raise InputError(f"it gives {file} the class {name!r}, which the training data does not have")
        if listed.setdefault(_key(file), (Path(file).name, numbers[name]))[1] != numbers[name]:
            raise InputError(f"it gives {file} two classes")
    return listed


def _key(file: str) -> str:
    return sorting_key(Path(file).name)[0]
