"""`fastcore-at eval`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo, secho

from fastcore_at.cli.typos import check_options

Text = str | None


def command(
    source: Annotated[Path, Argument(metavar="RUN|CHECKPOINT", help="A run's folder, or a file of weights.")],
    attacks: Annotated[
        str,
        Option(
            help="With commas: clean, fgsm, pgd-N, cw-N, apgd-ce, apgd-t, fab-t, square, and the suites "
            "aa (AutoAttack), aa-quick, aa-reference and paper."
        ),
    ] = "clean,pgd-10",
    checkpoint: Annotated[str, Option(help="best or last.")] = "best",
    data: Annotated[
        Text,
        Option(
            metavar="SOURCE", help="The images to score.  [default: the run's test set, else its hold-out]"
        ),
    ] = None,
    samples: Annotated[
        int | None, Option(help="Score only so many: the first, or some of each class if sorted by class.")
    ] = None,
    eps: Annotated[
        Text,
        Option(
            help="The attack's radius, such as 8/255.  [default: that of training, else 8/255, or 0.5 in l2]"
        ),
    ] = None,
    norm: Annotated[Text, Option(help="linf or l2.  [default: that of training]")] = None,
    step_size: Annotated[Text, Option(help="Of pgd-N and cw-N.  [default: eps/4]")] = None,
    restarts: Annotated[int, Option(help="Of single attacks. The aa suites keep their standard one.")] = 1,
    seed: Annotated[int, Option(help="Of the attacks' random starts.")] = 0,
    model: Annotated[
        Text,
        Option(help="A model's name, or MODULE:FACTORY.  [default: the model that the checkpoint names]"),
    ] = None,
    normalization: Annotated[
        Text,
        Option(help="Of another project's checkpoint: none, cifar10, cifar100, svhn, engstrom or imagenet."),
    ] = None,
    mean: Annotated[Text, Option(help="With --std, any other normalization, such as 0.5,0.5,0.4.")] = None,
    std: Annotated[Text, Option(help="Goes with --mean, such as 0.25,0.25,0.25.")] = None,
    entry: Annotated[Text, Option(help="Which state dict, in a file that holds several.")] = None,
    image_size: Annotated[int | None, Option(help="Resize and crop --data to this square.")] = None,
    loader: Annotated[
        str, Option(help="auto decodes images as needed. resident reads them all first.")
    ] = "auto",
    check: Annotated[
        bool, Option(help="Refuse a model or normalization that clean images show to be wrong.")
    ] = True,
    batch_size: Annotated[
        int | None, Option(help="Images attacked at once. Lower it to save memory.")
    ] = None,
    precision: Annotated[
        str, Option(help="Of the search: auto, fp32, fp16 or bf16. Scores are always taken in fp32.")
    ] = "auto",
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="For the result.  [default: RUN/evaluations, else ./evaluations]"),
    ] = None,
    save_examples: Annotated[
        Path | None, Option(metavar="FILE.safetensors", help="Save the adversarial examples.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure clean and robust accuracy.

    The same command again resumes an evaluation that was killed.
    """
    given = {key: value for key, value in locals().items() if key != "as_json"}
    check_options(given)

    from rich.console import Console

    from fastcore_at.cli.scores import Bars, table
    from fastcore_at.engine.launcher import is_leader
    from fastcore_at.training.assessment import assess

    leads = is_leader()
    bars = Bars(Console(stderr=True, quiet=not leads, markup=False, emoji=False))
    with bars.live:
        report = assess(**given, on_progress=bars.show)
    if not leads:
        return
    echo(json.dumps(report) if as_json else table(report))
    # Under the table, so that no copy of it goes without them.
    for warning in report["warnings"]:
        secho(f"WARNING: {warning}", fg="red", bold=True, err=as_json)
