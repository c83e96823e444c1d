"""Auto-PGD (Croce and Hein, 2020): momentum, and a step that halves whenever a sample stops improving."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from fastcore_at.attacks.draws import on_sphere
from fastcore_at.attacks.losses import CROSS_ENTROPY, Loss
from fastcore_at.attacks.oracle import Oracle
from fastcore_at.attacks.search import Attack, Slots, choose, choose_points
from fastcore_at.kernels import project
from fastcore_at.kernels.layout import per_sample

_MOMENTUM = 0.25


@dataclass
class APGDSlots(Slots):
    previous: Tensor
    step_size: Tensor
    best: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    last_loss: Tensor
    rises: Tensor
    """Steps that raised the loss, since the last checkpoint."""
    halved: Tensor
    """Whether the last checkpoint halved the step."""
    checked_loss: Tensor
    """The best loss at the last checkpoint."""


@dataclass(frozen=True)
class APGD(Attack[APGDSlots]):
    steps: int = 100
    loss: Loss = CROSS_ENTROPY
    rising_share: float = 0.75
    """The step halves unless more than this share of a window's steps raised the loss."""

    def start(self, x: Tensor, keys: Tensor) -> Tensor:
        return x + self.threat.eps * on_sphere(keys, x, self.threat.norm)

    def _extended(self, common: Slots, keys: Tensor) -> APGDSlots:
        filled = functools.partial(torch.full_like, common.lowest)
        return APGDSlots(
            **vars(common),
            previous=common.point.clone(),
            step_size=filled(2 * self.threat.eps),
            best=common.point.clone(),
            best_gradient=torch.zeros_like(common.point),
            best_loss=filled(-torch.inf),
            # As published, the first step is compared with a loss of 0, not with the start's.
            last_loss=filled(self.loss.zero),
            rises=filled(0),
            halved=torch.ones_like(common.unsound),
            checked_loss=filled(-torch.inf),
        )

    def _iterate(self, slots: APGDSlots, oracle: Oracle) -> None:
        slope = self._slope(slots, oracle, self.loss)
        self._observe(slots, slope.logits)
        moved, better = slots.step > 0, slope.loss > slots.best_loss
        slots.rises += moved & (slope.loss > slots.last_loss)
        choose(moved, slope.loss, slots.last_loss)
        choose_points(better, slots.point, slots.best)
        choose(better, slope.gradient, slots.best_gradient)
        choose(better, slope.loss, slots.best_loss)

        halving = self._checkpoint(slots)
        choose_points(halving, slots.best, slots.point)
        gradient = torch.where(per_sample(halving, slots.x), slots.best_gradient, slope.gradient)

        ahead = self.threat.step(slots.point, gradient, slots.x, slots.step_size)
        coasting = slots.previous.lerp_(slots.point, 2)
        ahead.lerp_(coasting, per_sample(moved.to(ahead.dtype) * _MOMENTUM, ahead))
        slots.previous.copy_(slots.point)
        slots.point.copy_(project(ahead, slots.x, self.threat.eps, self.threat.norm))

    def _checkpoint(self, slots: APGDSlots) -> Tensor:
        """Halve the steps that are due for it, and say which those were."""
        window = _windows(self.steps, slots.x.device)[slots.step.clamp_max(self.steps)]
        due = window > 0
        oscillating = slots.rises <= self.rising_share * window
        stalled = ~slots.halved & (slots.checked_loss >= slots.best_loss)
        halving = due & (oscillating | stalled)
        choose(halving, slots.step_size / 2, slots.step_size)
        choose(due, halving, slots.halved)
        choose(due, slots.best_loss, slots.checked_loss)
        slots.rises.masked_fill_(due, 0)
        return halving


@functools.cache
def _windows(steps: int, device: torch.device) -> Tensor:
    """By step, the length of the window that ends there, or 0. Never freed, since graphs read it."""
    window, shrinking, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    table, end = [0.0] * (steps + 1), window
    while end <= steps:
        table[end] = window
        window = max(window - shrinking, shortest)
        end += window
    return torch.tensor(table, device=device)
