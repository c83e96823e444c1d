"""`report`: from folders of runs to a table, a page or plots."""

import os
from collections.abc import Iterable
from pathlib import Path

from fastcore_at.engine.precision import choose_device
from fastcore_at.errors import InputError
from fastcore_at.files import write_text
from fastcore_at.options import Whole, convert, unknown
from fastcore_at.reporting import formats
from fastcore_at.reporting.manifest import CHECKPOINTS
from fastcore_at.training.gathering import gather
from fastcore_at.training.probing import add_probes
from fastcore_at.training.results import make_writable

Folder = str | os.PathLike[str]

SUFFIXES = {
    "html": (".html", ".htm"),
    "markdown": (".md", ".markdown"),
    "latex": (".tex",),
    "csv": (".csv",),
}
_TABLES = {"markdown": formats.as_markdown, "latex": formats.as_latex, "csv": formats.as_csv}
PLOT_FORMATS = ("pdf", "png", "svg")


def report(
    folders: Folder | Iterable[Folder],
    format: str | None = None,
    *,
    out: Folder | None = None,
    plots: Folder | None = None,
    plot_format: str = "pdf",
    checkpoint: str = "best",
    samples: int = 256,
    device: str = "auto",
) -> str:
    """The report of some sweeps, runs or folders of runs, which is also written to the file `out`.

    `format` is html, markdown, latex or csv: by default that of `out`, else markdown. `plots` is a folder to
    save each plot in. Some plots attack each row's `checkpoint` on `samples` images; 0 leaves those out.
    """
    paths = [
        Path(each).expanduser() for each in ([folders] if isinstance(folders, str | os.PathLike) else folders)
    ]
    if not paths:
        raise InputError("Name a run's or a sweep's folder.")
    file, plot_folder = (None if path is None else Path(path).expanduser() for path in (out, plots))
    format = _choose_format(format, file)
    if plot_format not in PLOT_FORMATS:
        raise unknown("plot format", plot_format, PLOT_FORMATS)
    if checkpoint not in CHECKPOINTS:
        raise unknown("checkpoint", checkpoint, CHECKPOINTS)
    samples = convert("samples", samples, Whole)

    study = gather(paths)
    for folder in filter(None, (file and file.parent, plot_folder)):
        try:
            make_writable(folder)
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    if format == "html" or plot_folder:
        # Imported late: matplotlib takes a second, and a table does not need it.
        from fastcore_at.reporting import page
        from fastcore_at.reporting.plots import save_plots

        if samples:
            add_probes(study, checkpoint, samples, str(choose_device(device)))
        if plot_folder:
            save_plots(study, plot_folder, plot_format)
    text = page.as_html(study) if format == "html" else _TABLES[format](study)
    if file:
        write_text(file, text)
    return text


def _choose_format(format: str | None, out: Path | None) -> str:
    if format is not None and format not in SUFFIXES:
        raise unknown("format", format, SUFFIXES)
    if out is None:
        return format or "markdown"
    if out.is_dir():
        raise InputError(f"{out} is a folder. --out names the report's file.")
    implied = next((name for name, suffixes in SUFFIXES.items() if out.suffix.lower() in suffixes), None)
    if implied and format not in (None, implied):
        raise InputError(f"The format is {format}, but {out.name} is a name for {implied}.")
    if not implied and out.exists():
        raise InputError(f"{out} exists, and is not named like a report, so it is left alone.")
    if not (chosen := format or implied):
        raise InputError(f"Give --format, or end {out.name} in .html, .md, .tex or .csv.")
    return chosen
