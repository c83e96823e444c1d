"""The rows that a sweep asks for: methods or a recipe's rows, by every choice of the varied options."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.methods import find_method, method_name
from fastcore_at.options import listed
from fastcore_at.reporting.manifest import Row
from fastcore_at.training.recipes import Recipe
from fastcore_at.training.settings import overlay


@dataclass(frozen=True)
class Wish:
    """A row as its recipe has it, and what the user gave for it."""

    row: Row
    given: dict[str, Any]


def wishes(
    recipe: Recipe | None, methods: Any, labels: list[str], vary: Mapping[str, Any], given: Mapping[str, Any]
) -> list[Wish]:
    names = [] if methods is None else [method_name(find_method(each)) for each in listed("methods", methods)]
    names = list(dict.fromkeys(names))
    if recipe:
        rows = recipe.rows_for(names, labels)
    elif labels:
        raise InputError("--row chooses rows of a --recipe.")
    else:
        rows = [Row(name, name, {"method": name}) for name in names or ["law"]]
    choices = list(_choices(vary))
    return [Wish(_varied(row, choice), overlay(given, choice)) for row in rows for choice in choices]


def _choices(vary: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for key in vary:
        if key in ("method", "seed"):
            raise InputError(f"Vary the {key} with --{key}s.")
        if key in ("device", "out"):
            raise InputError(f"{key} cannot be varied.")
    for values in itertools.product(*(listed(key, each) for key, each in vary.items())):
        yield dict(zip(vary, values, strict=True))


def _varied(row: Row, choice: Mapping[str, Any]) -> Row:
    varied = {key: str(value) for key, value in choice.items()}
    label = ", ".join([row.label, *(f"{key}={value}" for key, value in varied.items())])
    return dataclasses.replace(row, label=label, varied=varied)
