"""One checkpoint up close: the loss around an image, and adversarial examples."""

from collections.abc import Iterator

import numpy as np

from fastcore_at.reporting.plots.canvas import ALARM, Plot, panels, wrapped
from fastcore_at.reporting.records import Probe, Trial

_INCHES_A_COLUMN = 1.15


def loss_surface(trial: Trial, probe: Probe) -> Iterator[Plot]:
    loss, margin = probe.arrays["loss"], probe.arrays["margin"]
    if not np.isfinite(loss).all():
        return
    offsets = probe.arrays["offsets"] / probe.conditions.eps
    figure, (solid, flat) = panels(2, height=3.6)
    labels = {"xlabel": "Adversarial direction (eps)", "ylabel": "Random direction (eps)"}
    ticks = {"xticks": (-1, 0, 1), "yticks": (-1, 0, 1)}

    solid.remove()
    surface = figure.add_subplot(1, 2, 1, projection="3d")
    surface.plot_surface(*np.meshgrid(offsets, offsets), loss, cmap="viridis", linewidth=0)
    surface.set(zlabel="Loss", **labels, **ticks)
    surface.view_init(24, -118)

    flat.grid(False)
    figure.colorbar(flat.contourf(offsets, offsets, loss, levels=14, cmap="viridis"), label="Loss")
    crossed = margin.min() < 0 < margin.max()
    if crossed:
        flat.contour(offsets, offsets, margin, levels=[0], colors=ALARM, linewidths=2)
    flat.plot(0, 0, marker="o", color="white", markeredgecolor="black", markersize=6)
    flat.set(aspect="equal", **labels, **ticks)
    caption = f"Cross-entropy around one image (the dot), for {_subject(trial, probe)}. "
    verdict = "right" if margin.min() > 0 else "wrong"
    caption += (
        "At the red line the prediction changes." if crossed else f"It is {verdict} on the whole square."
    )
    yield Plot("Loss surface", caption, figure)


def examples(trial: Trial, probe: Probe) -> Iterator[Plot]:
    if "clean" not in probe.arrays:
        return
    clean, attacked = probe.arrays["clean"], probe.arrays["attacked"]
    columns = len(clean)
    figure, axes = panels(columns, 3, height=1.25)
    figure.set_figwidth(min(figure.get_figwidth(), 0.3 + _INCHES_A_COLUMN * columns))
    for each in axes:
        each.set(xticks=[], yticks=[], frame_on=False)
    for place, (before, after) in enumerate(zip(clean, attacked, strict=True)):
        change = after - before
        stretched = 0.5 + change / (2 * max(np.abs(change).max(), 1e-12))
        column = axes[place::columns]
        for each, image in zip(column, (before, stretched, after), strict=True):
            pixels = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(0)
            each.imshow(pixels.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="none")
        truth, guess = (_class_name(probe, probe.arrays[key][place]) for key in ("labels", "guesses"))
        column[0].set_title(wrapped(truth, 14, 2), fontsize=9)
        column[-1].set_xlabel(wrapped(guess, 14, 2), color=ALARM)
    for each, label in zip(axes[::columns], ("Clean", "Change", "Attacked"), strict=True):
        each.set_ylabel(label)
    caption = (
        f"Images that PGD-10 broke, for {_subject(trial, probe)}: "
        "the class is above and the wrong prediction below. The change is shown at full contrast."
    )
    yield Plot("Adversarial examples", caption, figure)


def _class_name(probe: Probe, label: int) -> str:
    return probe.class_names[label] if label < len(probe.class_names) else f"class {label}"


def _subject(trial: Trial, probe: Probe) -> str:
    return f"the {probe.checkpoint} checkpoint of {trial.name}{' (collapsed)' * (trial.collapse is not None)}"
