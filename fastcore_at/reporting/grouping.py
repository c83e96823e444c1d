"""Decides which runs are seeds of one experiment, and names the experiments."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from fastcore_at.options import in_255ths
from fastcore_at.reporting.records import Group, Trial

# Methods differ in most settings by their nature. These are worth naming even between methods.
_HEADLINE = ("model", "eps", "norm", "epochs")
# These follow from other settings, so they are named only if nothing else differs.
_DERIVED = (
    *("val_samples", "validations", "watch_samples", "hold_out"),
    *("model_digest", "factory_digest", "data_digest"),
)


def same_experiments(trials: Iterable[Trial]) -> list[list[Trial]]:
    """A second run of the same seed is no further sample, so it stands apart too."""
    parts: list[list[Trial]] = []
    for trial in trials:
        if (part := next((part for part in parts if _belongs(trial, part)), None)) is None:
            parts.append(part := [])
        part.append(trial)
    return [sorted(part, key=lambda trial: trial.seed or 0) for part in parts]


def _belongs(trial: Trial, part: list[Trial]) -> bool:
    # A sweep's cell has no settings until it starts.
    return all(
        other.seed != trial.seed
        and (other.settings == trial.settings or not (other.settings and trial.settings))
        for other in part
    )


def group_runs(trials: Sequence[Trial]) -> list[Group]:
    """For runs outside a sweep. A label is the method, and the settings that set it apart."""
    parts = same_experiments(trial for trial in trials if trial.settings)
    groups = [Group("", part[0].settings["method"], part) for part in parts]
    several_sets = len({group.settings["data_digest"] for group in groups}) > 1
    for group in groups:
        peers = [other for other in groups if _may_meet(group, other)]
        keys = [key for key in _differing(peers) if key in _HEADLINE]
        keys += _telling([other for other in peers if other.method == group.method], keys, several_sets)
        data = [group.trials[0].data] * several_sets
        group.label = ", ".join([group.method, *data, *(setting_text(key, group) for key in keys)])
    return groups + [Group(trial.folder.name, "", [trial]) for trial in trials if not trial.settings]


def _may_meet(first: Group, second: Group) -> bool:
    """In one table. If not, the captions name the settings that set them apart."""
    if first.settings["data_digest"] == second.settings["data_digest"]:
        return True
    if not (first.finished and second.finished):
        return True
    ours, theirs = ({s.conditions for t in group.trials for s in t.scores} for group in (first, second))
    return bool(ours & theirs)


def label_apart(groups: Sequence[Group]) -> None:
    """Adds to equal labels the settings that differ, or else the folder."""
    for label, count in Counter(group.label for group in groups).items():
        if count > 1:
            twins = [group for group in groups if group.label == label]
            keys = _telling([group for group in twins if group.settings], (), False)
            for group in twins:
                group.label = ", ".join(
                    [label, *(setting_text(key, group) for key in keys if group.settings)]
                )
    counts = Counter(group.label for group in groups)
    # As little of the path as will do.
    for depth in (1, 2, None):
        labels = [group.label + _place(group, depth) * (counts[group.label] > 1) for group in groups]
        if len(set(labels)) == len(labels):
            break
    for group, label in zip(groups, labels, strict=True):
        group.label = label


def _place(group: Group, depth: int | None) -> str:
    folder = group.trials[0].folder if group.trials else group.sweep
    return f" ({'/'.join(folder.parts[-depth:]) if depth else folder})" if folder else ""


def _differing(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if any(g.settings.get(key) != groups[0].settings.get(key) for g in groups)]


def _telling(groups: Sequence[Group], named: Sequence[str], data_named: bool) -> list[str]:
    """The further keys that it takes to tell `groups` apart."""
    differing = _differing(groups)
    chosen = [key for key in differing if key not in _DERIVED]
    if not chosen and not (data_named and "data_digest" in differing):
        chosen = differing
    return [key for key in chosen if key not in named]


def common_settings(groups: Sequence[Group]) -> list[str]:
    """Those of the main settings that all runs share."""
    started = [group for group in groups if group.settings]
    shared = [key for key in _HEADLINE if started and key not in _differing(started)]
    return [setting_text(key, started[0]) for key in shared]


def setting_text(key: str, group: Group) -> str:
    value: Any = group.settings.get(key, "unset")
    if key == "eps":
        value = in_255ths(value)
    elif key.endswith("_digest"):
        value = value[:8]
    elif isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, float | list):
        parts = value if isinstance(value, list) else [value]
        value = ",".join(f"{part:g}" if isinstance(part, float) else str(part) for part in parts)
    return f"{key}={value}"
