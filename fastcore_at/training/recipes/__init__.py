"""Recipes: a table's rows, their settings and their published figures, in the TOML files of this folder."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.evaluation import attack_names
from fastcore_at.options import Count, Name, NonNegative, Whole, convert, convert_all, plain_name, unknown
from fastcore_at.reporting.manifest import Published, Row
from fastcore_at.training.config_file import read_config, with_underscores

_FOLDER = Path(__file__).parent

_SHARED = {"settings": dict, "guesses": list}
_KEYS = {
    **_SHARED,
    **{"format_version": int, "title": str, "source": str, "notes": list, "seeds": list},
    **{"expects": dict, "scoring": dict, "rows": list},
}
_ROW_KEYS = {**_SHARED, "label": str, "missing": str, "published": dict}
_EXPECTS = {"preset": str, "images": Count, "test_images": Count}
_SCORING = {"attacks": tuple[str, ...], "eps": NonNegative, "norm": str}
_SCORES = dict.fromkeys(("best", "last", "spread"), dict)
_COSTS = dict.fromkeys(("time", "minutes", "memory_gib"), NonNegative)


@dataclass(frozen=True)
class Recipe:
    name: str
    rows: list[Row]
    """With the settings and guesses that all rows share filled in."""
    title: str = ""
    notes: list[str] = field(default_factory=list)
    seeds: tuple[int, ...] = (0,)
    scoring: dict[str, Any] = field(default_factory=dict)
    expects: dict[str, Any] = field(default_factory=dict)
    """The preset and the sizes of the data that the published figures are of."""

    def rows_for(self, methods: list[str], labels: list[str]) -> list[Row]:
        """Methods and labels choose among a table's rows. A lone row is run with each method instead."""
        for label in labels:
            if label not in (known := [row.label for row in self.rows]):
                raise unknown(f"row of {self.name}", label, known)
        rows = [row for row in self.rows if not labels or row.label in labels]
        if len(self.rows) == 1 and methods:
            return [_with_method(rows[0], method) for method in methods]
        for method in methods:
            if method not in (known := list(dict.fromkeys(row.method for row in rows))):
                raise InputError(f"{self.name} has no such row for {method}, only for {', '.join(known)}.")
        return [row for row in rows if not methods or row.method in methods]

    def settings_for(self, method: object) -> dict[str, Any]:
        """Of the one row that `train` runs."""
        rows = (
            self.rows
            if len(self.rows) == 1 or method is None
            else self.rows_for([plain_name(str(method))], [])
        )
        if len(rows) > 1:
            raise InputError(
                f"{self.name} has {len(rows)} such rows, and train runs one. Choose it with --method, or use "
                f"sweep, with --row LABEL for some of: {'; '.join(row.label for row in rows)}."
            )
        if rows[0].missing:
            raise InputError(f"{rows[0].label} cannot be run: {rows[0].missing}")
        return rows[0].settings

    def scoring_for(self, norm: str | None) -> dict[str, Any]:
        """Its threat does not hold for cells that train in another `norm` than its rows do."""
        if norm is None or norm in (str(row.settings.get("norm", "linf")).lower() for row in self.rows):
            return self.scoring
        return {key: value for key, value in self.scoring.items() if key not in ("eps", "norm")}


def _with_method(row: Row, method: str) -> Row:
    if method == row.method:
        return row
    settings = row.settings | {"method": method}
    return dataclasses.replace(
        row, label=f"{row.label}, {method}", method=method, settings=settings, departures=["method"]
    )


def recipe_names() -> list[str]:
    return sorted((path.stem for path in _FOLDER.glob("*.toml")), key=_in_counting_order)


def _in_counting_order(name: str) -> tuple[str, int]:
    stem = name.rstrip("0123456789")
    return stem, int(name.removeprefix(stem) or 0)


def read_recipe(name: str | Path) -> Recipe:
    """One of ours by its name, or a FILE.toml."""
    if str(name).endswith(".toml"):
        path = Path(name).expanduser()
    elif str(name) in recipe_names():
        path = _FOLDER / f"{name}.toml"
    else:
        raise unknown("recipe", str(name), recipe_names())
    table = read_config(path)
    try:
        return _recipe(path.stem, table)
    except InputError as error:
        raise InputError(f"The recipe {path}: {error}") from None


def _recipe(name: str, table: dict[str, Any]) -> Recipe:
    _check(table, _KEYS)
    scoring = convert_all(table.get("scoring", {}), _SCORING)
    rows = [_row(name, each, table, scoring) for each in table.get("rows") or [{}]]
    if len({row.label for row in rows}) < len(rows):
        raise InputError("Each row needs a label of its own.")
    return Recipe(
        name,
        rows,
        table.get("title", name),
        list(convert("notes", table.get("notes", ()), tuple[str, ...])),
        convert("seeds", table.get("seeds") or [0], tuple[Whole, ...]),
        scoring,
        convert_all(table.get("expects", {}), _EXPECTS),
    )


def _row(name: str, row: object, table: dict[str, Any], scoring: dict[str, Any]) -> Row:
    if not isinstance(row, dict):
        raise InputError("Write each row as a [[rows]] table.")
    _check(row, _ROW_KEYS)
    shared, own = (with_underscores(each.get("settings", {})) for each in (table, row))
    settings = {"method": "law"} | shared | own
    if fixed := sorted(settings.keys() & {"seed", "device", "out", "recipe"}):
        raise InputError(f"{fixed[0]} does not belong in its settings.")
    guesses = [*table.get("guesses", ()), *row.get("guesses", ())]
    published = None
    if figures := row.get("published"):
        threat = {key: scoring[key] for key in ("eps", "norm") if key in scoring}
        published = Published(table.get("source", name), **threat, **_figures(figures))
    return Row(
        row.get("label", name),
        convert("method", settings["method"], Name),
        settings,
        guesses=list(convert("guesses", guesses, tuple[str, ...])),
        missing=row.get("missing", ""),
        published=published,
    )


def _figures(figures: dict[str, Any]) -> dict[str, Any]:
    converted = convert_all(figures, _SCORES | _COSTS)
    for key in _SCORES.keys() & figures.keys():
        _check({key: figures[key]}, _SCORES)
        converted[key] = convert_all(figures[key], dict.fromkeys(attack_names(figures[key]), NonNegative))
    return converted


def _check(table: Mapping[str, Any], kinds: Mapping[str, type]) -> None:
    words = {dict: "a table", list: "a list", str: "text", int: "a number"}
    for key, value in table.items():
        if key not in kinds:
            raise unknown("key", key, kinds)
        if not isinstance(value, kinds[key]):
            raise InputError(f"{key} must be {words[kinds[key]]}, not {value!r}.")
