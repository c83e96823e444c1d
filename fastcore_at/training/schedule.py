"""The learning rate and momentum of each step."""

import math

import numpy as np

from fastcore_at.training.settings import Settings


def rates_at(settings: Settings, step: float, total: int) -> tuple[float, float]:
    """For the step numbered `step`, from 0, of `total`."""
    assert settings.lr is not None and settings.peak_at is not None
    momentum, drops = (
        settings.momentum,
        0.1 ** sum(step >= round(share * total) for share in settings.milestones),
    )
    # Cycles lower the momentum as they raise the rate, as PyTorch's CyclicLR and OneCycleLR do.
    dip, height = min(0.1, momentum) * settings.cycle_momentum, 0.0
    if settings.schedule == "multistep":
        level = drops
    elif settings.schedule == "cosine":
        level = 1 - _eased(step / total)
    elif settings.schedule == "cyclic":
        level = height = _triangle(step, settings.peak_at * total, total)
    elif settings.schedule == "piecewise":
        level = float(np.interp(step / total, settings.knots, settings.levels)) * drops
        peaks = [value == max(settings.levels) for value in settings.levels]
        height = float(np.interp(step / total, settings.knots, peaks))
    else:
        top = settings.peak_at * total - 1
        height = _eased(_triangle(step, top, total - 1))
        floor = 1 / 25 if step <= top else 1 / 25e4
        level = floor + (1 - floor) * height
        dip = min(dip, 1 - momentum)
        momentum += dip / 2
    return settings.lr * level / (1 + settings.lr_decay * step), momentum - dip * height


def _triangle(step: float, top: float, end: int) -> float:
    return step / top if step < top else (end - step) / (end - top)


def _eased(share: float) -> float:
    return (1 - math.cos(math.pi * share)) / 2
