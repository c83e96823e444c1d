"""What all plots share: their look, their legends, and how they become files."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastcore_at.reporting.escapes import plain

# Okabe and Ito's colours, which the colour-blind can tell apart. Their red is kept for collapses.
BLUE, ORANGE, GREEN, PINK, SKY, GREY = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#444444"
ALARM = "#D5200A"
COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, GREY, "#8C6D31")
_MARKS = (("o", "-"), ("s", "--"), ("^", "-."), ("D", ":"), ("v", "-"), ("P", "--"), ("*", "-."))

_WIDTH = 9.5
_LEGEND_WIDTH = 135
_STYLE = {
    # Labels are users' text, in which a dollar is a dollar.
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 4,
    "lines.linewidth": 1.4,
    "savefig.dpi": 200,
    # Publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "fastcore-at",
}
_UNDATED: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    figure: Figure

    @property
    def share(self) -> float:
        """Of the usual width."""
        return self.figure.get_figwidth() / _WIDTH

    def render(self, format: str) -> bytes:
        out = io.BytesIO()
        self.figure.savefig(out, format=format, metadata=_UNDATED.get(format))
        return out.getvalue()


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Draw and render inside this. It sets the user's own style aside, which might run labels through TeX."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # A browser draws an SVG's text in its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def panels(columns: int, rows: int = 1, height: float = 2.9, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure((_WIDTH, height * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def look(place: int) -> dict[str, Any]:
    """Of the group at this place in the study, in every plot."""
    marker, line = _MARKS[place // len(COLOURS) % len(_MARKS)]
    return {"color": COLOURS[place % len(COLOURS)], "marker": marker, "linestyle": line}


def wrapped(text: str, width: int = 40, lines: int = 3) -> str:
    return textwrap.fill(plain(text), width, max_lines=lines, placeholder="...", break_on_hyphens=False)


def by_epoch(axes: Axes) -> None:
    axes.set_xlabel("Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, min_n_ticks=1))


def add_legend(figure: Figure, entries: Sequence[tuple[str, Artist]]) -> None:
    """Under the panels, each label once. The figure grows by the room that it takes."""
    unique = dict(entries)
    labels = [wrapped(label, 48) for label in unique]
    if not labels:
        return
    # In characters, with the line and the gap before the next.
    widths = [max(map(len, label.split("\n"))) + 9 for label in labels]
    columns = len(labels) if sum(widths) <= _LEGEND_WIDTH else _LEGEND_WIDTH // max(widths)
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-lines // columns))
    # Given explicitly, since matplotlib would leave out a label that starts with an underscore.
    figure.legend(list(unique.values()), labels, loc="outside lower center", ncols=columns)
