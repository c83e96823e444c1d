"""A run: its settings, its epoch loop and its folder."""

from fastcore_at.training.folder import Run
from fastcore_at.training.run import train

__all__ = ["Run", "train"]
