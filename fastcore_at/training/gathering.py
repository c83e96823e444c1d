"""Finds the sweeps and runs under some folders, and arranges them as a study."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.reporting.grouping import group_runs, label_apart, same_experiments
from fastcore_at.reporting.manifest import MANIFEST, Cell, Row, read_manifest
from fastcore_at.reporting.records import Group, Study, Trial
from fastcore_at.training.folder import Run
from fastcore_at.training.trials import read_trial, validation_scores

_DEEPEST = 3


def gather(folders: Sequence[Path]) -> Study:
    found = dict.fromkeys(path for folder in folders for path in _checked(folder))
    study, titles = Study("", []), []
    manifests = {path: manifest for path in found if (manifest := read_manifest(path))}
    for path, manifest in manifests.items():
        titles.append(manifest.title)
        study.notes += [note for note in manifest.notes if note not in study.notes]
        study.groups += [group for row in manifest.rows for group in _groups_of(row, path)]
    study.title = "; ".join(dict.fromkeys(filter(None, titles)))

    cells = {trial.folder for group in study.groups for trial in group.trials}
    loose = group_runs([read_trial(path) for path in found if path not in manifests and path not in cells])
    for group in loose:
        # For all of its seeds, so that the mean is not of those that happen to lack an evaluation.
        if not all(trial.scores for trial in group.finished):
            for trial in group.finished:
                trial.scores += validation_scores(trial)
    study.groups += loose
    label_apart(study.groups)
    return study


def _checked(folder: Path) -> list[Path]:
    if not folder.is_dir():
        problem = "is a file. Name a run's or a sweep's folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}.")
    if not (found := list(_search(folder, _DEEPEST))):
        raise InputError(f"{folder} holds no run and no sweep.")
    return found


def _search(folder: Path, depth: int) -> Iterator[Path]:
    run = Run(folder)
    if (folder / MANIFEST).is_file() or (run.config_path.is_file() and run.metrics_path.is_file()):
        yield folder.resolve()
    elif depth:
        for inner in sorted(folder.glob("[!.]*/")):
            yield from _search(inner, depth - 1)


def _groups_of(row: Row, sweep: Path) -> list[Group]:
    """One, unless the cells turn out to differ in more than their seed."""
    notes = [f"(our guess) {guess}" for guess in row.guesses]
    if row.departures:
        hidden = ", so the published figures are not shown" * (row.published is not None)
        notes.append(f"differs from the recipe in {', '.join(row.departures)}{hidden}.")
    published = None if row.departures else row.published
    parts = same_experiments(_trial_of(cell, sweep) for cell in row.cells) or [[]]
    return [Group(row.label, row.method, part, sweep, published, row.missing, notes) for part in parts]


def _trial_of(cell: Cell, sweep: Path) -> Trial:
    folder = sweep / cell.folder
    if Run(folder).config_path.exists():
        trial = read_trial(folder, cell.evaluations)
    else:
        gone = cell.status == "done"
        trial = Trial(folder, None, "unreadable" if gone else "not started", "its folder is gone." * gone)
    trial.seed = cell.seed
    if cell.status == "failed":
        trial.status, trial.detail, trial.scores = "failed", cell.error, []
    return trial
