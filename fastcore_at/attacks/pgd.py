"""Projected gradient ascent with a fixed step: FGSM, PGD, and PGD on the margin ("C&W")."""

from dataclasses import dataclass

from torch import Tensor

from fastcore_at.attacks.draws import in_ball
from fastcore_at.attacks.losses import CROSS_ENTROPY, Loss
from fastcore_at.attacks.oracle import Oracle
from fastcore_at.attacks.search import Attack, Slots


@dataclass(frozen=True)
class PGD(Attack[Slots]):
    step_size: float
    loss: Loss = CROSS_ENTROPY
    random_start: bool = True

    def start(self, x: Tensor, keys: Tensor) -> Tensor:
        return x + self.threat.eps * in_ball(keys, x, self.threat.norm) if self.random_start else x

    def _iterate(self, slots: Slots, oracle: Oracle) -> None:
        slope = self._slope(slots, oracle, self.loss)
        self._observe(slots, slope.logits)
        slots.point.copy_(self.threat.step(slots.point, slope.gradient, slots.x, self.step_size))
