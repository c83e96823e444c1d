"""The command line. Commands parse, call the library and print; they import PyTorch late."""

import sys

import typer

from fastcore_at import heap
from fastcore_at.cli import evaluate, export, info, pack, report, sweep, train
from fastcore_at.errors import describe, keeping_interrupts

app = typer.Typer(
    help="Adversarial training on fused Triton kernels, one CUDA graph a step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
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


def main(args: list[str] | None = None) -> None:
    heap.tune()
    try:
        with keeping_interrupts():
            app(args, prog_name="fastcore-at")
    except KeyboardInterrupt as interrupt:
        print(f"error: {describe(interrupt)}", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if (words := describe(error)) is None:
            raise
        sys.exit(f"error: {words}")
