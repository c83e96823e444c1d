"""`sweep`: from a request to a folder of trained and scored runs."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastcore_at.errors import InputError
from fastcore_at.methods import Method
from fastcore_at.options import Whole, convert, in_255ths, listed
from fastcore_at.reporting.manifest import Manifest, write_manifest
from fastcore_at.training.folder import Run
from fastcore_at.training.progress import Messages
from fastcore_at.training.recipes import read_recipe
from fastcore_at.training.report import report
from fastcore_at.training.request import read_given
from fastcore_at.training.sweeps.devices import slots_for
from fastcore_at.training.sweeps.folder import check_usable, locked
from fastcore_at.training.sweeps.grid import wishes
from fastcore_at.training.sweeps.journal import Journal, warning_once
from fastcore_at.training.sweeps.plan import Planner, Task
from fastcore_at.training.sweeps.pool import Pool


@dataclass(frozen=True)
class Sweep:
    """What `sweep` returns. It stands for its folder wherever a path is wanted."""

    path: Path
    manifest: Manifest
    failures: dict[str, str]
    """Of this call: each failed cell's name, and why."""

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def runs(self) -> dict[tuple[str, int], Run]:
        """The finished ones, by row label and seed."""
        cells = ((row, cell) for row in self.manifest.rows for cell in row.cells if cell.status == "done")
        return {(row.label, cell.seed): Run(self.path / cell.folder) for row, cell in cells}

    def table(self) -> str:
        return report([self.path], format="markdown")


def sweep(
    methods: str | Iterable[str | type[Method]] | None = None,
    seeds: str | int | Iterable[int] | None = None,
    *,
    vary: Mapping[str, Any] | None = None,
    recipe: str | Path | None = None,
    rows: str | Iterable[str] = (),
    attacks: str | Iterable[str] | None = None,
    eval_eps: float | str | None = None,
    eval_norm: str | None = None,
    step_size: float | str | None = None,
    samples: int | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Sweep:
    """Train each method, with each choice of the options in `vary` and each seed, and score best and last.

    `settings` are those of `train`; they win over the recipe's. `device` may name several. Finished cells are
    skipped. A cell that fails does not stop the others: see the result's `failures`.
    """
    vary, table = dict(vary or {}), read_recipe(recipe) if recipe else None
    settings = {key: value for key, value in settings.items() if value is not None}
    several = {*vary, *(key for key, values in (("method", methods), ("seed", seeds)) if values is not None)}
    if twice := sorted(several & settings.keys()):
        raise InputError(f"{twice[0]} is given twice: as one value, and as several.")
    given = read_given(settings | {"out": out}, config)
    method, seed = given.pop("method", None), given.pop("seed", table.seeds if table else 0)
    chosen_seeds = [
        convert("seed", each, Whole) for each in listed("seeds", seed if seeds is None else seeds)
    ]
    slots = slots_for(given.pop("device", "auto"))
    folder = Path(given.pop("out", None) or Path("runs", table.name if table else "sweep")).expanduser()
    labels = [rows] if isinstance(rows, str) else list(rows)
    wanted = wishes(table, method if methods is None else methods, labels, vary, given)
    scoring = {
        "attacks": attacks,
        "eps": eval_eps,
        "norm": eval_norm,
        "step_size": step_size,
        "samples": samples,
    }
    scoring = {key: value for key, value in scoring.items() if value is not None}

    console = Messages(progress)
    say = console.say
    check_usable(folder)
    with contextlib.ExitStack() as stack, warning_once() as warned:
        # A new folder is made only once the request has passed its checks.
        lock = stack.enter_context(locked(folder, say)) if folder.exists() else None
        manifest, tasks = Planner(folder, table, say).plan(wanted, chosen_seeds, scoring)
        lock = stack.enter_context(locked(folder, say)) if lock is None else lock
        write_manifest(folder, manifest)
        say(_summary(folder, manifest, tasks))
        (logs := folder / "logs").mkdir(exist_ok=True)
        Pool(tasks, Journal(folder, manifest, tasks, console, warned), lock, logs / "workers.log").run(slots)
    failures = {str(task): task.cell.error for task in tasks if task.cell.status == "failed"}
    return Sweep(folder, manifest, failures)


def _summary(folder: Path, manifest: Manifest, tasks: list[Task]) -> str:
    scoring, done = (
        manifest.scoring,
        sum(cell.status == "done" for row in manifest.rows for cell in row.cells),
    )
    lines = [
        f"{manifest.title or 'Sweep'}, in {folder}. Cells: {len(tasks)} to run, {done} already finished",
        f"Best and last are scored by {', '.join(scoring.attacks)} at eps {in_255ths(scoring.eps)} "
        f"({scoring.norm})" + (f", on at most {scoring.samples} images" if scoring.samples else ""),
        *(f"{row.label} cannot be run: {row.missing}" for row in manifest.rows if row.missing),
    ]
    if changed := dict.fromkeys(key for row in manifest.rows for key in row.departures):
        lines.append(f"Published figures are not comparable where these differ: {', '.join(changed)}")
    return "\n".join(lines)
