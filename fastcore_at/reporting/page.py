"""A study as one HTML file, which runs no script and loads nothing."""

import base64
from importlib import resources
from typing import Any

import jinja2

from fastcore_at.reporting.escapes import plain
from fastcore_at.reporting.formats import tables_of
from fastcore_at.reporting.grouping import setting_text
from fastcore_at.reporting.plots import Plot, group_plots, overview_plots, styled
from fastcore_at.reporting.records import Study

# With more rows than this, their sections start folded.
_MOST_OPEN = 6


def as_html(study: Study) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    source = resources.files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    with styled():
        return environment.from_string(source).render(
            study=study,
            tables=tables_of(study),
            overview=overview_plots(study.groups),
            group_plots=group_plots,
            setting_text=setting_text,
            address=_address,
            unfolded=len(study.groups) <= _MOST_OPEN,
        )


def _shown(value: Any) -> Any:
    """Markup that the template's own macros made is of a subclass, and passes."""
    return plain(value) if type(value) is str else value


def _address(plot: Plot) -> str:
    """As an image, an SVG can run nothing, and its ids cannot clash with another's."""
    return f"data:image/svg+xml;base64,{base64.b64encode(plot.render('svg')).decode()}"
