"""`fastcore-at eval`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from fastcore_at.options import in_255ths

Text = str | None


def command(
    source: Annotated[Path, Argument(metavar="RUN|CHECKPOINT")],
    attacks: Annotated[str, Option(help="From clean, fgsm and pgd-N, with commas.")] = "clean,pgd-10",
    checkpoint: Annotated[str, Option(help="best or last.")] = "best",
    model: Annotated[Text, Option(help="[default: the model that the checkpoint names]")] = None,
    data: Annotated[
        Text, Option(metavar="SOURCE", help="[default: the run's test set, else its hold-out]")
    ] = None,
    eps: Annotated[Text, Option(help="[default: that of training]")] = None,
    norm: Annotated[Text, Option(help="linf or l2.  [default: that of training]")] = None,
    step_size: Annotated[Text, Option(help="[default: eps/4]")] = None,
    restarts: int = 1,
    samples: Annotated[int | None, Option(help="Score only the first so many.")] = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str = "auto",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure clean and robust accuracy."""
    given = {key: value for key, value in locals().items() if key != "as_json"}

    from rich.console import Console
    from rich.progress import Progress

    from fastcore_at.training.assessment import assess

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("loading", total=None)

        def on_progress(attack: str, done: int, total: int) -> None:
            bar.update(task, description=attack, completed=done, total=total)

        report = assess(**given, on_progress=on_progress)
    echo(json.dumps(report) if as_json else _as_text(report))


def _as_text(report: dict[str, Any]) -> str:
    chose = ", which also chose this checkpoint" if report["split_chose_checkpoint"] else ""
    lines = [
        f"{report['checkpoint']}: {report['weights']} weights of epoch {report['epoch']:g}",
        f"{report['samples']} images of {report['data']}, {report['split']} split{chose}",
        f"eps {in_255ths(report['eps'])} ({report['norm']}), step {in_255ths(report['step_size'])}, "
        f"restarts {report['restarts']}",
    ]
    scores = dict(report["accuracy"])
    if len(scores.keys() - {"clean"}) > 1:
        scores["worst case"] = report["worst_case"]
    return "\n".join([*lines, *(f"  {name:<11}{score:6.2f}%" for name, score in scores.items())])
