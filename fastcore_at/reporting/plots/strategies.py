"""What LAS's strategy network chose, epoch by epoch."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.artist import Artist
from matplotlib.ticker import MaxNLocator

from fastcore_at.options import in_255ths
from fastcore_at.reporting.plots.canvas import COLOURS, GREY, Plot, add_legend, by_epoch, panels, wrapped
from fastcore_at.reporting.records import Group

_TITLES = {"eps": "Eps", "steps": "Steps", "step": "Step size", "kl": "KL weight"}


def strategies(group: Group) -> Iterator[Plot]:
    logs = ([row for row in trial.history if "strategy" in row.get("method", {})] for trial in group.trials)
    trial, rows = max(zip(group.trials, logs, strict=True), key=lambda pair: len(pair[1]), default=(None, []))
    if trial is None or not rows:
        return
    epochs, names = [row["epoch"] for row in rows], list(rows[0]["method"]["strategy"])
    figure, axes = panels(len(names), 3, height=2.1, sharex=True)
    entries: list[tuple[str, Artist]] = []
    for column, name in enumerate(names):
        histogram, entropy, fixed = axes[column :: len(names)]
        heads = [row["method"]["strategy"][name] for row in rows]
        in_levels = name in ("eps", "step") and in_255ths(trial.settings["eps"]).endswith("/255")
        scale = 255 if in_levels else 1
        values = scale * np.array(heads[0]["values"])
        histogram.set_title(wrapped(_TITLES.get(name, name)) + " (/255)" * in_levels)

        counts = np.array([head["counts"] for head in heads])
        shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
        half = (values[1] - values[0] if len(values) > 1 else 1) / 2 or 0.5
        extent = (epochs[0] - 0.5, epochs[-1] + 0.5, values[0] - half, values[-1] + half)
        cells = histogram.imshow(
            shares.T, "Blues", aspect="auto", interpolation="none", vmin=0, origin="lower", extent=extent
        )
        figure.colorbar(cells, label="% of choices", pad=0.02)
        histogram.grid(False)
        histogram.yaxis.set_major_locator(MaxNLocator(5, integer=bool((values.round(6) % 1 == 0).all())))

        entropy.plot(epochs, np.array([head["entropy"] for head in heads], float), color=GREY, marker=".")
        entries.append(("uniform choice", entropy.axhline(math.log(len(values)), color=GREY, linestyle=":")))
        entropy.set_ylim(bottom=0, top=1.1 * math.log(max(len(values), 2)))

        # A value that was not finite is stored as null, which becomes NaN here.
        expected, drawn = (
            scale * np.array([head.get(key, []) for head in heads], float).T for key in ("expected", "drawn")
        )
        for number, (means, draws, colour) in enumerate(zip(expected, drawn, COLOURS, strict=False), 1):
            entries.append((f"image {number}", fixed.plot(epochs, means, color=colour)[0]))
            fixed.plot(epochs, draws, ".", color=colour, alpha=0.5)
        fixed.set_ylim(*extent[2:])
        by_epoch(fixed)
    for each, label in zip(
        axes[:: len(names)], ("Chosen", "Entropy (nats)", "For fixed images"), strict=True
    ):
        each.set_ylabel(label)
    add_legend(figure, entries)
    caption = (
        f"The attack strategies of {trial.name}: each epoch's histogram, the policy's mean entropy, "
        "and its expected choice (lines) and one draw (dots) for the same few validation images."
    )
    yield Plot("Strategies", caption, figure)
