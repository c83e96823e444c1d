"""The command line. Commands parse, call the library and print; they import PyTorch late."""

import sys

import typer

from fastcore_at import heap
from fastcore_at.cli import evaluate, export, info, pack, report, sweep, train
from fastcore_at.errors import FastcoreError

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
    heap.keep_freed_memory()
    try:
        app(args, prog_name="fastcore-at")
    except (FastcoreError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and type(error).__name__ != "OutOfMemoryError":
            raise
        sys.exit(f"error: out of memory. Try a smaller --batch-size. {str(error).partition('. GPU')[0]}")
