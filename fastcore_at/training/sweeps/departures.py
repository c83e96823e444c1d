"""Where a row's run differs from its recipe, so that its published figures no longer apply."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.reporting.manifest import Row, Scoring
from fastcore_at.training.settings import INCIDENTAL, resolve
from fastcore_at.training.sweeps.checks import Preview
from fastcore_at.training.sweeps.grid import Wish

# The data is compared by its kind and size. No paper's figure is of one precision or one seed.
_HARMLESS = (*INCIDENTAL, "precision", "seed", "preset", "watch_samples")
_OF_SCORING = ("eval_eps", "eval_norm", "step_size", "samples")


def in_training(wish: Wish, preview: Preview, expects: Mapping[str, Any]) -> list[str]:
    settings = preview.settings
    keys = [key for key in wish.given if key not in _HARMLESS]
    try:
        own = _values(wish.row.settings, preview)
    except InputError:
        # The recipe does not fit this data at all, so whatever the user gave has changed it.
        changed = keys
    else:
        now = _values(preview.given, preview)
        changed = [key for key in keys if own.get(key) != now.get(key)]
    facts = {"preset": settings.preset, "images": preview.images, "test_images": preview.test_images}
    other = [key for key, value in expects.items() if facts[key] != value]
    changed += ["test_data"] if other == ["test_images"] else ["data"] if other else []
    if settings.val_data and settings.select_on != "test" and "val_data" not in wish.row.settings:
        changed.append("val_data")
    return [*wish.row.departures, *changed]


def _values(given: Mapping[str, Any], preview: Preview) -> dict[str, Any]:
    settings, method = resolve(type(preview.method), given, preview.settings.preset, preview.shape)
    return dataclasses.asdict(settings) | method.options()


def with_scoring(row: Row, scoring: Scoring, test_images: float) -> list[str]:
    """The row's departures, with those of its scoring brought up to date."""
    if (published := row.published) is None:
        return []
    differs = (
        not math.isclose(scoring.eps, published.eps),
        scoring.norm != published.norm,
        scoring.step_size is not None,
        scoring.samples is not None and scoring.samples < test_images,
    )
    kept = [key for key in row.departures if key not in _OF_SCORING]
    return kept + [key for key, does in zip(_OF_SCORING, differs, strict=True) if does]
