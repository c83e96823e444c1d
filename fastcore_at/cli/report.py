"""`fastcore-at report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from fastcore_at.cli.typos import check_options


def command(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Sweeps, runs, or folders of them.")],
    format: Annotated[
        str | None, Option(help="html, markdown, latex or csv.  [default: that of --out, else markdown]")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="[default: tables are printed; a page is report.html in the first DIR]"),
    ] = None,
    plots: Annotated[Path | None, Option(metavar="DIR", help="Also save each plot as a file.")] = None,
    plot_format: Annotated[str, Option(help="pdf, png or svg.")] = "pdf",
    checkpoint: Annotated[str, Option(help="The one that plots attack: best or last.")] = "best",
    samples: Annotated[int, Option(help="How many images they attack. 0 leaves those plots out.")] = 256,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Tabulate runs, with the mean and spread over seeds. The HTML page also has plots."""
    if format == "html" and out is None:
        out = folders[0] / "report.html"
    given = dict(locals())
    check_options(given)

    from fastcore_at.training.report import report

    text = report(**given)
    if out is None:
        echo(text, nl=False)
    else:
        echo(f"report in {out}")
    if plots is not None:
        echo(f"plots in {plots}", err=out is None)
