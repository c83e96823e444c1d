"""Sweeps: methods by options by seeds, each cell trained and scored."""

from fastcore_at.training.sweeps.sweeping import Sweep, sweep

__all__ = ["Sweep", "sweep"]
