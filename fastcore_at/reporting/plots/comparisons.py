"""Plots that put the groups side by side. Like a table's column, a plot never mixes conditions."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.lines import Line2D

from fastcore_at.options import in_255ths
from fastcore_at.reporting.plots.canvas import ALARM, Plot, add_legend, by_epoch, look, panels
from fastcore_at.reporting.plots.training import ROBUST, series
from fastcore_at.reporting.records import Conditions, Group, Probe, Trial, hardware_of
from fastcore_at.reporting.summary import Line, summarize
from fastcore_at.reporting.table import time_unit

_CROSS: dict[str, Any] = {"color": ALARM, "marker": "X", "markersize": 9, "linestyle": "", "zorder": 5}
_VALIDATED, _WATCHED = ("validation", "live", ROBUST), ("watch", "pgd")
_FEWEST_POINTS = 3
_UNKNOWN = "hardware that was not recorded"


def robustness_curves(groups: Sequence[Group]) -> Iterator[Plot]:
    alike: dict[tuple[Any, ...], list[tuple[int, Trial]]] = defaultdict(list)
    for place, group in enumerate(groups):
        for trial in group.trials:
            if validated := next((row["validation"] for row in trial.history if "validation" in row), None):
                key = (trial.settings.get(name) for name in ("eps", "norm", "data_digest", "chosen_on"))
                alike[validated["split"], validated["balanced"], *key].append((place, trial))
    for (split, balanced, eps, norm, *_), members in alike.items():
        trials = [trial for _, trial in members]
        hardware = hardware_of(trials)
        figure, axes = panels(2 if len(hardware) == 1 else 1, height=3.2, sharey=True)
        name, unit = time_unit(max(trial.seconds for trial in trials))
        entries: list[tuple[str, Artist]] = []
        crosses: list[tuple[str, Artist]] = []
        # One or two validations make no curve, but the watch looks at every epoch.
        watched = any(
            len(series(t, _VALIDATED)[0]) < min(_FEWEST_POINTS, len(series(t, _WATCHED)[0])) for t in trials
        )
        for place, trial in members:
            epochs, values = series(trial, _WATCHED if watched else _VALIDATED)
            clock = [0.0, *itertools.accumulate(row["seconds"] / unit for row in trial.history)]
            scales: list[Sequence[float]] = [epochs, [clock[epoch] for epoch in epochs]]
            for each, x in zip(axes, scales, strict=False):
                entries.append((groups[place].label, each.plot(x, values, alpha=0.85, **look(place))[0]))
                if trial.collapse in epochs:
                    at = epochs.index(trial.collapse)
                    crosses.append(("collapse", each.plot(x[at], values[at], **_CROSS)[0]))
        by_epoch(axes[0])
        axes[0].set_ylabel(f"{'PGD' if watched else 'PGD-10'} {'class-balanced ' * balanced}accuracy (%)")
        for each in axes[1:]:
            each.set_xlabel(f"Training time ({name})")
        add_legend(figure, entries + crosses)
        sizes = sorted({trial.settings["val_samples"] for trial in trials})
        images = f"{sizes[0]:,}" + f" to {sizes[-1]:,}" * (len(sizes) > 1)
        timed = f"Timed on {min(hardware) or _UNKNOWN}." if len(hardware) == 1 else "The hardware differed."
        caption = (
            f"Robustness of the live weights during training, with a line for each seed: {images} images of "
            f"{trials[0].data}, {split} split, eps {in_255ths(eps)} ({norm}). {timed}"
        )
        caption += (
            " Epochs without a validation show the quick check: PGD-5, often on fewer images." * watched
        )
        yield Plot("Robustness curves", caption, figure)


def accuracy_against_time(groups: Sequence[Group]) -> Iterator[Plot]:
    places = {id(group): place for place, group in enumerate(groups)}
    for summary in summarize(groups):
        checkpoint = "best" if any(line.checkpoint == "best" for line in summary.lines) else "last"
        alike: dict[str, list[Line]] = defaultdict(list)
        for line in summary.lines:
            if line.checkpoint == checkpoint and line.cost and line.cost.seconds:
                alike[line.cost.hardware].append(line)
        for hardware, lines in alike.items():
            common = [attack for attack in summary.attacks if all(attack in line.scores for line in lines)]
            if len(lines) < 2 or not common:
                continue
            # The weakest, which is clean as a rule, and the one that leaves the least.
            strongest = min(
                reversed(common), key=lambda attack: sum(line.scores[attack].mean for line in lines)
            )
            attacks = list(dict.fromkeys([common[0], strongest]))
            figure, axes = panels(len(attacks), height=3.2)
            times = [line.cost.seconds for line in lines if line.cost and line.cost.seconds]
            name, unit = time_unit(longest := max(seconds.mean for seconds in times))
            entries: list[tuple[str, Artist]] = []
            for each, attack in zip(axes, attacks, strict=True):
                for line, seconds in zip(lines, times, strict=True):
                    style: dict[str, Any] = look(places[id(line.group)]) | {"linestyle": "", "markersize": 7}
                    if line.status == "collapsed":
                        style |= {"marker": "X", "markersize": 10, "markeredgecolor": ALARM}
                    score = line.scores[attack]
                    each.errorbar(seconds.mean / unit, score.mean, score.deviation, capsize=3, **style)
                    entries.append((_label(line.group, line.trials[0]), Line2D([], [], **style)))
                each.set(xlabel=f"Training time ({name})", ylabel="Accuracy (%)", title=str(attack))
                each.set_xlim(0, 1.08 * longest / unit)
            add_legend(figure, entries)
            caption = (
                f"Accuracy of the {checkpoint} checkpoint against time on {hardware or _UNKNOWN}: "
                f"{summary.conditions}. Bars are sample standard deviations over seeds."
            )
            yield Plot("Accuracy against time", caption, figure)


def _label(group: Group, trial: Trial) -> str:
    return group.label if trial.collapse is None else f"{group.label}, {trial.name} (collapsed)"


def attack_curves(groups: Sequence[Group]) -> Iterator[Plot]:
    alike: dict[Conditions, list[tuple[int, Trial, Probe]]] = defaultdict(list)
    for place, group in enumerate(groups):
        for trial in group.trials:
            if trial.probe:
                alike[trial.probe.conditions].append((place, trial, trial.probe))
    for conditions, members in alike.items():
        figure, axes = panels(3, sharey=True)
        in_levels = in_255ths(conditions.eps).endswith("/255")
        scale, unit = (255, " (/255)") if in_levels else (1, "")
        entries: list[tuple[str, Artist]] = []
        for place, trial, probe in members:
            style = look(place)
            if trial.collapse is not None:
                style |= {"marker": "X", "linestyle": ":"}
            for each, name, factor in zip(
                axes, ("eps", "steps", "step_size"), (scale, 1, scale), strict=True
            ):
                x, y = zip(
                    *((value * factor, accuracy) for value, accuracy in probe.curves[name]), strict=True
                )
                entries.append((_label(groups[place], trial), each.plot(x, y, **style)[0]))
                if name != "eps":
                    each.set_xscale("log")
                    each.minorticks_off()
                    each.set_xticks(x, [f"{value:.2g}" if value < 1 else f"{value:.3g}" for value in x])
        axes[0].set(xlabel=f"Test eps{unit}", ylabel="Accuracy (%)", title="By eps, with 10 steps of eps/4")
        axes[1].set(xlabel="Steps", title="By steps, each of eps/4")
        axes[2].set(xlabel=f"Step size{unit}", title="By step size, with 10 steps")
        add_legend(figure, entries)
        checkpoint = members[0][2].checkpoint
        caption = f"Accuracy as PGD grows, for the {checkpoint} checkpoint of one seed a row: {conditions}."
        yield Plot("Attack strength", caption, figure)
