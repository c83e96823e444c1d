"""Describes the methods and settings. `python -m fastcore_at.cli.cataloguing` rewrites catalogue.json."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from fastcore_at.cli.catalogue import PATH, Entry
from fastcore_at.evaluation.protocol import Protocol
from fastcore_at.loaders.sources import SPLITS
from fastcore_at.methods import METHODS, Method
from fastcore_at.models.normalization import NORMALIZATIONS
from fastcore_at.options import option_types
from fastcore_at.reporting.manifest import CHECKPOINTS
from fastcore_at.training.report import PLOT_FORMATS, SUFFIXES
from fastcore_at.training.settings import Settings


def describe(name: str, cls: type[Method]) -> Entry:
    method = cls()
    return {
        "name": name,
        "summary": cls.summary,
        "paper": cls.paper,
        "passes": dict(zip(("forward", "input_gradient", "weight_gradient"), method.passes(), strict=True)),
        "options": method.options(),
        "choices": _choices(cls.option_types()),
        "fixed": cls.fixed,
        "guesses": cls.guesses,
        "recipe": cls.recipe,
        "presets": cls.presets,
    }


def _choices(kinds: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    return {name: get_args(kind) for name, kind in kinds.items() if get_origin(kind) is Literal}


def catalogue_text() -> str:
    settings = {"options": dataclasses.asdict(Settings()), "choices": _choices(option_types(Settings))}
    choices = _choices(option_types(Protocol)) | {
        "checkpoint": CHECKPOINTS,
        "format": tuple(SUFFIXES),
        "loader": _choices(option_types(Settings))["loader"],
        "normalization": tuple(NORMALIZATIONS),
        "plot_format": PLOT_FORMATS,
        "split": SPLITS,
    }
    whole = {
        "choices": choices,
        "settings": settings,
        "methods": [describe(*each) for each in METHODS.items()],
    }
    # A line for each method, so that a diff shows which have changed.
    return json.dumps(whole).replace(' {"name":', '\n{"name":') + "\n"


if __name__ == "__main__":
    PATH.write_text(catalogue_text(), encoding="utf-8")
