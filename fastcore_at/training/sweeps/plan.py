"""Joins the rows that are asked for with those already in the folder, and lists the cells left to do."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.models.names import is_factory
from fastcore_at.reporting.manifest import Cell, Manifest, Row, read_manifest
from fastcore_at.training.folder import Run, stored_config
from fastcore_at.training.recipes import Recipe
from fastcore_at.training.request import over_recipe
from fastcore_at.training.settings import INCIDENTAL, SOURCE_KEYS
from fastcore_at.training.sweeps import departures
from fastcore_at.training.sweeps.checks import Checker, Preview, naming_row
from fastcore_at.training.sweeps.folder import cell_name, has_started, refresh
from fastcore_at.training.sweeps.grid import Wish
from fastcore_at.training.sweeps.scoring import choose_scoring, same_scores


@dataclass(frozen=True, eq=False)
class Task:
    row: Row
    cell: Cell
    preview: Preview
    is_trained: bool

    def __str__(self) -> str:
        return f"{self.row.label}, seed {self.cell.seed}"


def _code_in(row: Row) -> set[str]:
    """What running the row would import: a MODULE:NAME under any key, or whatever a recipe file names."""
    given = {key: str(value) for key, value in row.settings.items() if key not in (*SOURCE_KEYS, "device")}
    return {
        value
        for key, value in given.items()
        if key == "recipe" or (":" in value if key == "method" else is_factory(value))
    }


class Planner:
    """Reads the folder, and changes nothing in it."""

    def __init__(self, folder: Path, recipe: Recipe | None, say: Callable[[str], None]) -> None:
        self._folder, self._recipe, self._say = folder, recipe, say
        self._checker = Checker()
        self._previews: dict[str, Preview] = {}
        self._stored = stored = read_manifest(folder)
        self._rows = {row.label: row for row in stored.rows} if stored else {}
        for row in self._rows.values():
            for cell in row.cells:
                refresh(folder, cell)
        if stored and recipe and stored.recipe not in ("", recipe.name) and self._has_runs():
            raise InputError(f"{folder} holds the recipe {stored.recipe}. Choose another --out.")

    def plan(
        self, wishes: Sequence[Wish], seeds: Sequence[int], scoring: Mapping[str, Any]
    ) -> tuple[Manifest, list[Task]]:
        for wish in wishes:
            with naming_row(wish.row.label):
                self._add(wish, seeds)
        if not self._previews:
            raise InputError(f"{wishes[0].row.label} cannot be run: {wishes[0].row.missing}")
        wanted = {(wish.row.label, seed) for wish in wishes for seed in seeds}
        self._drop_unstarted(wanted, {wish.row.label for wish in wishes})
        manifest = self._manifest(scoring, seeds[0])
        if self._stored and not same_scores(self._stored.scoring, manifest.scoring):
            wanted |= self._forget_scores(wishes)
        self._warn_of_uneven_rows(wishes)

        tasks = [
            Task(
                row, cell, preview := self._preview_of(row), self._epochs_of(cell) == preview.settings.epochs
            )
            for row in manifest.rows
            for cell in row.cells
            if cell.status != "done" and (row.label, cell.seed) in wanted
        ]
        for task in tasks:
            task.cell.status, task.cell.error = "pending", ""
        for row in manifest.rows:
            images = self._previews[row.label].test_images if row.label in self._previews else math.inf
            row.departures = departures.with_scoring(row, manifest.scoring, images)
        # A whole table of one seed comes first.
        return manifest, sorted(tasks, key=lambda task: task.cell.seed)

    def _epochs_of(self, cell: Cell) -> int:
        run = Run(self._folder / cell.folder)
        try:
            return len(run.history)
        except (InputError, FileNotFoundError):
            # Training restores the file, or says why it cannot.
            return 0

    def _has_runs(self) -> bool:
        return any(has_started(self._folder, cell) for row in self._rows.values() for cell in row.cells)

    def _add(self, wish: Wish, seeds: Sequence[int]) -> None:
        label = wish.row.label
        cells = self._rows[label].cells if label in self._rows else []
        self._rows[label] = row = dataclasses.replace(wish.row, cells=[])
        if row.missing:
            return
        row.settings, row.cells = over_recipe(row.settings, wish.given), cells
        for seed in seeds:
            if seed not in (cell.seed for cell in cells):
                taken = {cell.folder for other in self._rows.values() for cell in other.cells}
                cells.append(Cell(seed, cell_name(label, seed, taken)))
        cells.sort(key=lambda cell: cell.seed)
        preview = self._preview(row)
        row.settings = preview.given
        if self._recipe and row.published:
            row.departures = departures.in_training(wish, preview, self._recipe.expects)

    def _preview(self, row: Row) -> Preview:
        """A row's seeds share their settings, so one run that has started stands for all."""
        started = [cell for cell in row.cells if stored_config(Run(self._folder / cell.folder))]
        cell = (started or row.cells)[0]
        self._previews[row.label] = self._checker.preview(row.settings, cell.seed, self._folder / cell.folder)
        return self._previews[row.label]

    def _preview_of(self, row: Row) -> Preview:
        with naming_row(row.label):
            return self._previews.get(row.label) or self._preview(row)

    def _drop_unstarted(self, wanted: set[tuple[str, int]], labels: set[str]) -> None:
        """An earlier command's cell that left no run has no place in the table."""
        for label, row in list(self._rows.items()):
            row.cells = [c for c in row.cells if (label, c.seed) in wanted or has_started(self._folder, c)]
            if not (row.cells or row.missing or label in labels):
                del self._rows[label]

    def _manifest(self, given: Mapping[str, Any], seed: int) -> Manifest:
        stored, recipe = self._stored if self._has_runs() else None, self._recipe
        previews = list(self._previews.values())
        of_recipe = recipe.scoring_for(previews[0].given.get("norm")) if recipe else {}
        earlier = dataclasses.asdict(stored.scoring) if stored else of_recipe
        usual = {key: value for key, value in previews[0].given.items() if key != "eps"}
        scoring = choose_scoring(given, earlier, previews, lambda: self._checker.preview(usual, seed))
        rows = list(self._rows.values())
        if recipe:
            return Manifest(scoring, rows, recipe.title, recipe.name, recipe.notes)
        return dataclasses.replace(stored, scoring=scoring, rows=rows) if stored else Manifest(scoring, rows)

    def _forget_scores(self, wishes: Sequence[Wish]) -> set[tuple[str, int]]:
        """Returns the cells that had finished: they are scored again, whether asked for or not.

        The manifest may be somebody else's, so code that only it names is never imported.
        """
        finished, named = set(), {name for wish in wishes for name in _code_in(self._rows[wish.row.label])}
        for row in self._rows.values():
            if unnamed := ", ".join(sorted(_code_in(row) - named)):
                self._say(
                    f"{row.label} imports {unnamed}, so only a command that names that scores it again."
                )
            for cell in row.cells:
                cell.evaluations = {}
                if cell.status == "done":
                    cell.status = "pending"
                    finished |= set() if unnamed else {(row.label, cell.seed)}
        if finished:
            self._say("The scoring has changed, so the finished runs are scored again.")
        return finished

    def _warn_of_uneven_rows(self, wishes: Sequence[Wish]) -> None:
        """A row that is added later, with other options, would pass for a fair comparison."""
        labels = {wish.row.label for wish in wishes}
        earlier = next((row for row in self._rows.values() if row.label not in labels), None)
        if earlier is None or self._recipe:
            return
        row = self._rows[wishes[0].row.label]
        shown = {"method", *INCIDENTAL, *row.varied, *earlier.varied} - {"data"}
        keys = sorted((row.settings.keys() | earlier.settings.keys()) - shown)
        if uneven := [key for key in keys if row.settings.get(key) != earlier.settings.get(key)]:
            self._say(f"Note: {row.label} and {earlier.label} were given different {', '.join(uneven)}.")
