"""One group's training, epoch by epoch."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from fastcore_at.reporting.plots.canvas import (
    ALARM,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    Plot,
    add_legend,
    by_epoch,
    panels,
)
from fastcore_at.reporting.records import Group, Trial

ROBUST = "pgd-10"

# The panel, the label, the keys in an epoch's row, a factor, and the look.
_CURVES: tuple[tuple[int, str, tuple[str, ...], int, dict[str, Any]], ...] = (
    (0, "training loss", ("train", "loss"), 1, {"color": GREY}),
    (1, "clean", ("validation", "live", "clean"), 1, {"color": GREEN, "marker": "o"}),
    (1, "one attack step", ("watch", "single_step"), 1, {"color": ORANGE, "linestyle": ":"}),
    (1, "PGD, quick check", ("watch", "pgd"), 1, {"color": BLUE, "linestyle": ":"}),
    (1, "PGD-10", ("validation", "live", ROBUST), 1, {"color": BLUE, "marker": "o"}),
    (
        1,
        "clean, averaged weights",
        ("validation", "average", "clean"),
        1,
        {"color": GREEN, "linestyle": "--", "marker": "x"},
    ),
    (
        1,
        "PGD-10, averaged weights",
        ("validation", "average", ROBUST),
        1,
        {"color": BLUE, "linestyle": "--", "marker": "x"},
    ),
    (2, "attack success rate", ("attack_success_rate",), 1, {"color": PINK}),
    (2, "gate open", ("train", "gate"), 100, {"color": GREY, "linestyle": "-."}),
)


def series(trial: Trial, keys: Sequence[str], factor: float = 1) -> tuple[list[int], list[float]]:
    """The epochs that logged this, and its values. One that was not finite leaves a gap."""
    epochs, values = [], []
    for row in trial.history:
        value: Any = row
        for key in keys:
            if key not in value:
                break
            value = value[key]
        else:
            epochs.append(row["epoch"])
            values.append(math.nan if value is None else factor * value)
    return epochs, values


def training_curves(group: Group) -> Iterator[Plot]:
    if not (trials := [trial for trial in group.trials if trial.history]):
        return
    figure, axes = panels(3)
    entries: list[tuple[str, Artist]] = []
    for panel, label, keys, factor, style in _CURVES:
        for trial in trials:
            epochs, values = series(trial, keys, factor)
            if epochs:
                lone: dict[str, Any] = {"marker": "."} if len(epochs) == 1 else {}
                entries.append((label, axes[panel].plot(epochs, values, alpha=0.8, **lone | style)[0]))
    gated = any("gate" in trial.history[0]["train"] for trial in trials)
    titles = ("Training loss", "Validation accuracy (%)", f"Attack success rate{' and gate' * gated} (%)")
    for each, title in zip(axes, titles, strict=True):
        each.set_title(title)
        by_epoch(each)
    for each in axes[1:]:
        each.set_ylim(-3, 103)
    for trial in trials:
        entries += _mark_collapse(trial, axes)
    add_legend(figure, entries)

    caption = "A line for each seed. Dotted curves are the check for a collapse, often on fewer images."
    caption += " The attack success rate is the share of attacked training images that are misclassified."
    caption += " The gate is the share of steps that entered the weight average." * gated
    yield Plot("Training", caption, figure)


def _mark_collapse(trial: Trial, axes: Sequence[Axes]) -> Iterator[tuple[str, Artist]]:
    if trial.collapse is not None:
        for each in axes:
            line = each.axvline(trial.collapse, color=ALARM, linestyle="--")
            yield f"{trial.name} collapsed by epoch {trial.collapse}", line
