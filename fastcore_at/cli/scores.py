"""What `eval` shows: survivors while it runs, and the table at its end."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from fastcore_at.options import in_255ths

if TYPE_CHECKING:
    from fastcore_at import evaluation

Report = dict[str, Any]


class Bars:
    """A bar for each stage on a terminal. In a log, a line as each stage ends."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._tasks: dict[str, TaskID] = {}
        self._ended: set[str] = set()
        self.live = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[status]}"),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=4,
        )

    def show(self, now: "evaluation.Progress") -> None:
        name = now.stage if now.attack == now.stage else f"{now.attack}: {now.stage}"
        status = f"{now.survivors:,} of {now.samples:,} survive ({100 * now.survivors / now.samples:.2f}%)"
        if name not in self._tasks:
            self._tasks[name] = self.live.add_task(name, status=status)
        self.live.update(self._tasks[name], completed=now.done, total=now.total, status=status)
        if now.done == now.total and name not in self._ended and not self._console.is_terminal:
            self._ended.add(name)
            self._console.print(f"{name}: {status}", highlight=False, soft_wrap=True)


def table(report: Report) -> str:
    return "\n".join([*_heading(report), *_scores(report), *_notes(report)])


def _heading(report: Report) -> Iterator[str]:
    if report["weights"] is None:
        yield f"{report['checkpoint']}: as {report['model']}, with normalization {report['normalization']}"
    else:
        yield f"{report['checkpoint']}: {report['weights']} weights of epoch {report['epoch']:g}"
    if report["unfinished"]:
        yield f"the run is unfinished: {report['unfinished']}"
    chose = ", which also chose this checkpoint" if report["split_chose_checkpoint"] else ""
    yield f"{report['samples']} images of {report['data']}, {report['split']} split{chose}"
    stepped = any(name.startswith(("pgd-", "cw-")) for name in report["accuracy"])
    step = f", step {in_255ths(report['step_size'])}" if stepped else ""
    yield f"eps {in_255ths(report['eps'])} ({report['norm']}){step}, seed {report['seed']}"


def _scores(report: Report) -> Iterator[str]:
    for name, score in report["accuracy"].items():
        (low, high), stages, title = (report[key][name] for key in ("intervals", "stages", "titles"))
        remarks = [f"class-balanced {report['balanced_accuracy'][name]:.2f}%"] * report["skewed_classes"]
        remarks += [title] if title != name else []
        if name == "aa-reference":
            remarks.append(" ".join(report["reference"].values()))
        elif len(stages) == 1:
            remarks.append(_effort(stages[0]))
        yield f"  {name:<13}{score:6.2f}%  [{low:5.1f}, {high:5.1f}]  {', '.join(remarks)}".rstrip()
        for stage in stages if len(stages) > 1 else []:
            left = f"{stage['survivors']:,} survive"
            yield f"    {stage['attack']:<11}{100 * stage['survivors'] / report['samples']:6.2f}%  " + (
                f"{left:<16}{_effort(stage)}"
            )
    if len(report["accuracy"].keys() - {"clean"}) > 1:
        yield f"  {'worst case':<13}{report['worst_case']:6.2f}%"


def _effort(stage: Report) -> str:
    counts = {"step": stage["steps"], "target": stage["targets"], "restart": stage["restarts"]}
    return ", ".join(f"{count:,} {unit}{'s' * (count != 1)}" for unit, count in counts.items() if count)


def _notes(report: Report) -> Iterator[str]:
    yield "in brackets: 95% confidence intervals"
    if report["skewed_classes"]:
        yield "class-balanced: the mean of the classes' own scores, since their sizes differ"
    for key, words in (("stored", "stored in"), ("examples", "examples in")):
        if report[key]:
            yield f"{words} {report[key]}"
