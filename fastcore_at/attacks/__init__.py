"""The perturbation loops that methods and evaluation share."""

from fastcore_at.attacks.noise import Noise
from fastcore_at.attacks.threat import DEFAULT_EPS, Start, Threat

__all__ = ["DEFAULT_EPS", "Noise", "Start", "Threat"]
