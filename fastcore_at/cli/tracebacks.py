"""Shortens the traceback of a bug in the user's own model or loss."""

from pathlib import Path
from types import TracebackType

from fastcore_at.plugins import is_installed

_PACKAGE = Path(__file__).parents[1]
# In a checkout, two of our packages are links to folders beside this one.
_OURS = (_PACKAGE, _PACKAGE.with_name("kernels"), _PACKAGE.with_name("loaders"))


def from_users_code(trace: TracebackType | None) -> TracebackType | None:
    """`trace` from its first frame in a file of the user's. None if it has none."""
    while trace is not None:
        file = Path(trace.tb_frame.f_code.co_filename)
        if file.is_file() and not (
            is_installed(file) or any(file.is_relative_to(folder) for folder in _OURS)
        ):
            break
        trace = trace.tb_next
    return trace
