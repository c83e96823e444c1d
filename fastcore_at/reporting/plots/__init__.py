"""A study's plots. Draw and render them inside `styled()`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastcore_at.files import replacing, write_text
from fastcore_at.reporting.escapes import plain
from fastcore_at.reporting.plots import comparisons, images, strategies, training
from fastcore_at.reporting.plots.canvas import Plot, styled
from fastcore_at.reporting.records import Group, Study

__all__ = ["Plot", "group_plots", "overview_plots", "save_plots", "styled"]


def overview_plots(groups: Sequence[Group]) -> Iterator[Plot]:
    yield from comparisons.robustness_curves(groups)
    yield from comparisons.accuracy_against_time(groups)
    yield from comparisons.attack_curves(groups)


def group_plots(group: Group) -> Iterator[Plot]:
    yield from training.training_curves(group)
    yield from strategies.strategies(group)
    for trial in group.trials:
        if trial.probe:
            yield from images.loss_surface(trial, trial.probe)
            yield from images.examples(trial, trial.probe)


def save_plots(study: Study, folder: Path, format: str) -> None:
    """A plot does not say what it was measured on, so the captions go beside them."""
    sections = [("", overview_plots(study.groups))]
    sections += [(group.label, group_plots(group)) for group in study.groups]
    used: Counter[str] = Counter()
    captions = []
    with styled():
        for label, plots in sections:
            for plot in plots:
                stem = re.sub(r"[^a-z0-9]+", "-", f"{label[:80]} {plot.title}".lower()).strip("-")
                used[stem] += 1
                name = f"{stem}{f'-{used[stem]}' * (used[stem] > 1)}.{format}"
                with replacing(folder / name) as partial:
                    partial.write_bytes(plot.render(format))
                captions.append(plain(f"{name}: {f'{label}. ' * bool(label)}{plot.caption}") + "\n")
    write_text(folder / "plot-captions.txt", "".join(captions))
