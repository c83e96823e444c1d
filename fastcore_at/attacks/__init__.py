"""The perturbation loops that methods and evaluation share."""

from fastcore_at.attacks.noise import Noise
from fastcore_at.attacks.threat import Start, Threat

__all__ = ["Noise", "Start", "Threat"]
