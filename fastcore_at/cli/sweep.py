"""`fastcore-at sweep` and `fastcore-at recipes`."""

import inspect
import json
import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from fastcore_at.cli import train
from fastcore_at.cli.typos import check_sweep
from fastcore_at.errors import FastcoreError

Text = str | None


def command(
    methods: Annotated[
        Text, Option("--methods", "--method", help="With commas. Of a table's recipe, only their rows.")
    ] = None,
    seeds: Annotated[
        Text, Option("--seeds", "--seed", help="With commas, such as 0,1,2.  [default: 0]")
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="A row for each value of any setting or option. Bracket a list."),
    ] = None,
    rows: Annotated[
        list[str] | None, Option("--row", metavar="LABEL", help="Only this row of the recipe.")
    ] = None,
    attacks: Annotated[Text, Option(help="As for `eval`.  [default: clean,pgd-10]")] = None,
    eval_eps: Annotated[Text, Option(help="The eps of all scores.  [default: that of training]")] = None,
    eval_norm: Annotated[Text, Option(help="The norm of all scores.  [default: that of training]")] = None,
    step_size: Annotated[Text, Option(help="Of pgd-N and cw-N.  [default: eps/4]")] = None,
    samples: Annotated[int | None, Option(help="Score only so many images, as `eval` does.")] = None,
    device: Annotated[
        Text, Option(help="With commas, a worker for each.  [default: every visible GPU, else the CPU]")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: runs/RECIPE or runs/sweep]")] = None,
    **of_train: Any,
) -> None:
    """Train and score each method with each seed. The same command again goes on where it stopped."""
    options = dict(locals())
    given = train.keywords(options.pop("of_train") | options)
    given["vary"] = train.assigned("--vary", vary or [], taken={})
    check_sweep(given)

    from fastcore_at.training.sweeps import sweep

    result = sweep(**given)
    echo(result.table())
    if failed := [f"  {name}: {error}" for name, error in result.failures.items()]:
        raise FastcoreError("\n".join(["These cells failed. The same command tries them again.", *failed]))


def _with_options_of_train(signature: inspect.Signature) -> inspect.Signature:
    own = [parameter for parameter in signature.parameters.values() if parameter.name != "of_train"]
    replaced = {"method", "seed", *signature.parameters}
    inherited = inspect.signature(train.command).parameters.values()
    return signature.replace(parameters=[*own, *(each for each in inherited if each.name not in replaced)])


# Typer reads the signature, so an option that `train` gains is one of `sweep` too.
command.__signature__ = _with_options_of_train(inspect.signature(command))  # type: ignore[attr-defined]


def recipes(
    name: Annotated[Text, Argument(help="Show this one's rows. It may be a FILE.toml.")] = None,
) -> None:
    """List the papers' tables and the speedruns. With a name, show its settings, figures and guesses."""
    from fastcore_at.training.recipes import read_recipe, recipe_names

    if name is None:
        for recipe in map(read_recipe, recipe_names()):
            echo(f"{recipe.name:<22}{recipe.title}")
        return
    recipe = read_recipe(name)
    echo("\n".join([recipe.title, *(_wrapped("note", note) for note in recipe.notes)]))
    for row in recipe.rows:
        lines = [("settings", _pairs(row.settings))]
        if row.published:
            lines += [("best", _pairs(row.published.best)), ("last", _pairs(row.published.last))]
        lines += [*(("guess", guess) for guess in row.guesses), ("missing", row.missing)]
        echo("\n".join([f"\n{row.label}", *(_wrapped(kind, text) for kind, text in lines if text)]))


def _pairs(values: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)

    return " ".join(f"{key}={text(value)}".replace('"', "") for key, value in values.items())


def _wrapped(kind: str, text: str) -> str:
    first = f"  {kind + ':':<10}"
    return textwrap.fill(text, 110, initial_indent=first, subsequent_indent=" " * 12, break_on_hyphens=False)
