"""The learning rate and momentum of each step."""

import math

from fastcore_at.training.settings import Settings


def rates_at(settings: Settings, step: int, total: int) -> tuple[float, float]:
    """For the step numbered `step`, from 0, of `total`."""
    assert settings.lr is not None and settings.peak_at is not None
    peak, momentum = settings.lr, settings.momentum
    if settings.schedule == "multistep":
        return peak * 0.1 ** sum(step >= round(share * total) for share in settings.milestones), momentum
    if settings.schedule == "cosine":
        return peak * (1 - _eased(step / total)), momentum
    # Both cycles lower the momentum as they raise the rate, as PyTorch's CyclicLR and OneCycleLR do.
    if settings.schedule == "cyclic":
        height = _triangle(step, settings.peak_at * total, total)
        return peak * height, momentum - min(0.1, momentum) * height
    top = settings.peak_at * total - 1
    height = _eased(_triangle(step, top, total - 1))
    floor = peak / 25 if step <= top else peak / 25e4
    return floor + (peak - floor) * height, momentum + min(0.05, momentum, (1 - momentum) / 2) * (
        1 - 2 * height
    )


def _triangle(step: int, top: float, end: int) -> float:
    return step / top if step < top else (end - step) / (end - top)


def _eased(share: float) -> float:
    return (1 - math.cos(math.pi * share)) / 2
