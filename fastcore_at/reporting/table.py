"""A summary as cells and notes of plain text. Every format but CSV prints this, with its own escapes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fastcore_at.reporting.grouping import common_settings
from fastcore_at.reporting.records import Attack, Spread, Trial
from fastcore_at.reporting.summary import Line, Summary

NONE = "-"
GIB = 2**30


class Cell(NamedTuple):
    text: str = ""
    published: str = ""


class Column(NamedTuple):
    heading: str
    cells: list[Cell]
    numeric: bool = True


class Note(NamedTuple):
    text: str
    alarm: bool = False


@dataclass(frozen=True)
class Table:
    caption: str
    columns: list[Column]
    starts: list[bool]
    """For each row, whether it is its group's first."""
    flagged: list[bool]
    notes: list[Note]

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def text_rows(self) -> Iterator[tuple[list[str], bool]]:
        """Each with its entry of `starts`. Published figures get a row under ours, which keeps it narrow."""
        for row, start in zip(self.rows, self.starts, strict=True):
            yield [cell.text for cell in row], start
            if any(cell.published for cell in row):
                yield ["", "(publ.)", *(cell.published and f"({cell.published})" for cell in row[2:])], False


def time_unit(longest: float) -> tuple[str, float]:
    return ("s", 1) if longest < 600 else ("min", 60)


def lay_out(summary: Summary) -> Table:
    lines = summary.lines
    starts = [place == 0 or line.group is not lines[place - 1].group for place, line in enumerate(lines)]
    labels = [Cell(line.group.label * start) for line, start in zip(lines, starts, strict=True)]
    columns = [
        Column("Method", labels, False),
        Column("Checkpoint", [Cell(line.checkpoint + "†" * line.chose_checkpoint) for line in lines], False),
        Column("n", [Cell(str(len(line.trials)) if line.scores else "") for line in lines]),
        *(Column(str(attack), [_score(line, attack) for line in lines]) for attack in summary.attacks),
        *_costs(lines, starts),
        Column("Remarks", [Cell(_remark(line, lines)) for line in lines], False),
    ]
    shared = ", ".join(common_settings([line.group for line in lines]))
    caption = f"Accuracy (%) on {summary.conditions}." if summary.conditions else "No run has scores yet."
    return Table(
        caption + f" Trained with {shared}." * bool(shared),
        [
            column
            for column in columns
            if any(cell.published or cell.text not in ("", NONE) for cell in column.cells)
        ],
        starts,
        [line.status != "finished" or bool(line.warnings) for line in lines],
        [Note(text, alarm=True) for text in dict.fromkeys(_alarms(lines))]
        + [Note(text) for text in dict.fromkeys(_explanations(summary))],
    )


def _score(line: Line, attack: Attack) -> Cell:
    if (spread := line.scores.get(attack)) is None:
        return Cell(NONE if line.scores else "")
    text = spread.text(2) + f" (n={spread.n})" * (spread.n != len(line.trials))
    published = line.published_score(attack)
    return Cell(text, Spread(*published, 0).text(2) if published else "")


def _costs(lines: Sequence[Line], starts: Sequence[bool]) -> list[Column]:
    costs = [line.cost for line in lines if line.cost]
    name, unit = time_unit(max((cost.seconds.mean for cost in costs if cost.seconds), default=0))
    headings = [f"Time ({name})", "Time / FGSM-RS", "Memory (GiB)", "Hardware"]
    columns = [Column(heading, [], heading != "Hardware") for heading in headings]
    for place, (line, start) in enumerate(zip(lines, starts, strict=True)):
        cells = [Cell()] * len(columns)
        # Best and last come from the same runs, so their cost is said once.
        if (cost := line.cost) and (start or cost != lines[place - 1].cost):
            published = line.published
            cells = [
                Cell(cost.seconds.text(1, unit) if cost.seconds else NONE),
                Cell(_number(cost.relative) or NONE, _number(published.time if published else None)),
                Cell(
                    _number(cost.peak_memory and cost.peak_memory / GIB) or NONE,
                    _number(published.memory_gib if published else None),
                ),
                Cell(cost.hardware or "not recorded"),
            ]
        for column, cell in zip(columns, cells, strict=True):
            column.cells.append(cell)
    return columns if len({cost.hardware for cost in costs}) > 1 else columns[:-1]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _seeds(trials: Sequence[Trial]) -> str:
    if len(trials) == 1:
        return trials[0].name
    return f"seeds {', '.join(str(trial.seed) for trial in trials)}"


def _remark(line: Line, lines: Iterable[Line]) -> str:
    remarks = []
    if line.status != "finished":
        remarks.append(f"{_seeds(line.trials)} {line.status}" if line.trials else line.status)
    elif any(other.group is line.group and other.status == "collapsed" for other in lines):
        remarks.append(f"{_seeds(line.trials)} only")
    return "; ".join(remarks + ["see warning"] * bool(line.warnings))


def collapse_text(trial: Trial) -> str:
    recovered = ", and recovered" * (not trial.history[-1].get("collapsed"))
    return f"catastrophic overfitting by epoch {trial.collapse}{recovered}"


def _alarms(lines: Iterable[Line]) -> Iterator[str]:
    for line in lines:
        label = line.group.label
        if line.group.missing:
            yield f"{label} cannot be run: {line.group.missing}"
        for trial in line.trials:
            if trial.collapse is not None:
                yield f"{label}, {trial.name}: {collapse_text(trial)}. It is in no mean."
            if trial.detail:
                yield f"{label}, {trial.name}, {trial.status}: {trial.detail}"
        yield from (f"WARNING for {label}, {warning}" for warning in line.warnings)


def _explanations(summary: Summary) -> Iterator[str]:
    lines, conditions = summary.lines, summary.conditions
    if conditions is not None:
        if any(spread.n > 1 for line in lines for spread in line.scores.values()):
            yield "Mean ± sample standard deviation over n seeds."
        if conditions.in_training:
            yield "These are the runs' own validation scores. For test scores, run fastcore-at eval on each."
    if any(line.chose_checkpoint for line in lines):
        yield "† The same images chose this checkpoint, which flatters it."
    sources = dict.fromkeys(line.published.source for line in lines if line.published)
    if sources:
        yield f"publ.: on the whole test set and the authors' hardware, from {'; '.join(sources)}."
    yield from _cost_notes(lines)
    # A note that several rows share is said once.
    groups = list({id(line.group): line.group for line in lines}.values())
    for text in (text for group in groups for text in group.notes):
        labels = [group.label for group in groups if text in group.notes]
        yield f"{'All rows' if len(labels) == len(groups) > 1 else '; '.join(labels)}: {text}"
    for group in groups:
        if (
            conditions
            and not conditions.balanced
            and group.published
            and not any(line.published for line in lines if line.group is group)
        ):
            yield "Published figures stand only beside scores on the test split, at the paper's eps."


def _cost_notes(lines: Sequence[Line]) -> Iterator[str]:
    costs = [line.cost for line in lines if line.cost]
    hardware = {cost.hardware for cost in costs}
    if any(cost.seconds for cost in costs):
        where = f", on {min(hardware) or 'hardware that was not recorded'}" if len(hardware) == 1 else ""
        yield f"Time is that of the training steps, without validation or start-up{where}."
    if "mixed" in hardware:
        yield "Runs on mixed hardware get no time or memory."
    if baselines := dict.fromkeys(cost.baseline.label for cost in costs if cost.baseline):
        yield f"Relative times need the same hardware, model and data. Unit: {'; '.join(baselines)}."
    if any(cost.peak_memory for cost in costs):
        yield "Memory is the highest peak of any seed: allocated on a GPU, resident on a CPU."
