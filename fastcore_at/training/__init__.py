"""A run: its settings, its epoch loop and its folder."""

from typing import TYPE_CHECKING

from fastcore_at.lazy import imported_on_use

if TYPE_CHECKING:
    from fastcore_at.training.folder import Run
    from fastcore_at.training.run import train

__all__ = ["Run", "train"]
__getattr__ = imported_on_use(__name__, Run="folder", train="run")
