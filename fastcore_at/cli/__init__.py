"""The command line. Commands parse, call the library and print; they import PyTorch late."""

import os
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from fastcore_at import __version__, heap
from fastcore_at.cli import evaluate, export, info, pack, report, sweep, train
from fastcore_at.cli.tracebacks import from_users_code
from fastcore_at.errors import describe, keeping_interrupts

app = typer.Typer(
    help="Adversarial training on fused Triton kernels, one CUDA graph a step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("report")(report.command)
app.command("sweep")(sweep.command)
app.command("recipes")(sweep.recipes)
app.command("pack")(pack.command)
app.command("export")(export.command)
app.command("methods")(info.methods)
app.command("doctor")(info.doctor)


def _say_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fastcore-at {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _fail(message: str) -> NoReturn:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        # A failed job's process group is not shut down, and its threads can abort an ordinary exit.
        print(message, file=sys.stderr, flush=True)
        os._exit(1)
    sys.exit(message)


def main(args: list[str] | None = None) -> None:
    heap.tune()
    try:
        with keeping_interrupts():
            app(args, prog_name="fastcore-at")
    except KeyboardInterrupt as interrupt:
        print(f"error: {describe(interrupt)}", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if words := describe(error):
            _fail(f"error: {words}")
        if (theirs := from_users_code(error.__traceback__)) is None:
            raise
        sys.exit("".join(traceback.format_exception(type(error), error, theirs)).rstrip())
