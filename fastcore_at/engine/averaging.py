"""The schedule of the weight average: EMA, SE-EMA and Auto-EMA."""

import torch
from torch import Tensor

from fastcore_at.methods import Method


def next_blend(method: Method, updates: Tensor, gate: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The share of the live weights that enters the average now. Counts the update, unless `gate` is shut."""
    if method.averaging == "ema":
        blend = torch.full_like(updates, 1 - method.ema_decay, dtype=dtype)
    else:
        # 1 - min(decay, (k + 1) / (k + 10)), without the cancellation.
        blend = (9 / (updates + 10).to(dtype)).clamp_(min=1 - method.ema_decay)
    updates.add_(1 if gate is None else gate)
    return blend if gate is None else blend * gate


def is_warm(method: Method, updates: int) -> bool:
    """Whether the average has run long enough to stand for the trained model."""
    # Five horizons. Before that it lags the live weights, or still holds over 1% of the initial ones.
    return method.averaging != "none" and updates >= round(5 / (1 - method.ema_decay))
