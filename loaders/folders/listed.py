"""A flat folder of images whose labels are listed in a text file."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.files import MOST_TEXT_BYTES
from fastcore_at.loaders.folders.files import open_files
from fastcore_at.loaders.folders.walk import images_in, sorting_key
from fastcore_at.loaders.guards import damaged_unless, naming, read_file
from fastcore_at.loaders.labels import folded
from fastcore_at.loaders.lazyset import LazySet

_SEPARATORS = ";,\t "


def lines_of(content: bytes) -> list[str]:
    """Those that are neither blank nor comments."""
    return [
        text for line in content.decode("utf-8-sig").splitlines() if (text := line.strip())[:1] not in "#"
    ]


def read_rows(table: Path, separators: str = _SEPARATORS) -> list[list[str]]:
    """The rows of two or more cells, so not a title. A spreadsheet may have changed the separator."""
    with naming(table), damaged_unless("a table in UTF-8"):
        lines = read_file(table, MOST_TEXT_BYTES).decode("utf-8-sig").splitlines()
        separator = max(separators, key=lambda mark: sum(mark in line for line in lines))
        rows = (
            [cell.strip() for cell in row]
            for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)
        )
        return [row for row in rows if sum(map(bool, row)) > 1 and not row[0].startswith("#")]


def read_columns(table: Path, *names: str) -> list[list[str]]:
    """The named columns of the rows below the header."""
    wanted = [folded(name) for name in names]
    for separator in _SEPARATORS:
        rows = read_rows(table, separator)
        for number, row in enumerate(rows, 1):
            header = [folded(cell).replace(" ", "") for cell in row]
            if set(wanted) <= set(header):
                places = [header.index(name) for name in wanted]
                return [[row[place] if place < len(row) else "" for place in places] for row in rows[number:]]
    raise InputError(f"{table} has no line that names the columns {' and '.join(names)}")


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
