"""Targeted FAB (Croce and Hein, 2020): walks along the decision boundary, towards the image."""

from dataclasses import dataclass

from torch import Tensor

from fastcore_at.attacks.draws import on_sphere
from fastcore_at.attacks.losses import TARGETED_MARGIN
from fastcore_at.attacks.oracle import Oracle, lengths
from fastcore_at.attacks.search import Attack, Slots, choose_points
from fastcore_at.kernels import plane_step
from fastcore_at.kernels.layout import per_sample

_OVERSHOOT = 1.05
_MOST_BIAS = 0.1
_PULL_BACK = 0.9


@dataclass(frozen=True)
class FAB(Attack[Slots]):
    """Its iterates may leave the ball. Only those inside it can become the witness."""

    steps: int = 100

    @property
    def iterations(self) -> int:
        return self.steps

    def start(self, x: Tensor, keys: Tensor) -> Tensor:
        return x

    def restart(self, x: Tensor, keys: Tensor) -> Tensor:
        return x + self.threat.eps / 2 * on_sphere(keys, x, self.threat.norm)

    def _iterate(self, slots: Slots, oracle: Oracle) -> None:
        x, point, norm = slots.x, slots.point, self.threat.norm
        slope = self._slope(slots, oracle, TARGETED_MARGIN)
        # The boundary, taken as a plane, seen from the iterate and from the image.
        height = slope.loss * slope.scale
        height_of_x = height + (x - point).mul_(slope.gradient).sum(tuple(range(1, x.ndim)))
        from_point = plane_step(point, slope.gradient, height, norm)
        from_x = plane_step(x, slope.gradient, height_of_x, norm)
        near, far = (lengths(move, norm).clamp_min(1e-8) for move in (from_point, from_x))
        bias = per_sample((near / (near + far)).clamp_max(_MOST_BIAS), x)
        point.add_(from_point, alpha=_OVERSHOOT).lerp_(x.add(from_x, alpha=_OVERSHOOT), bias).clamp_(0, 1)

        inside = lengths(point - x, norm) <= self.threat.eps
        crossed = self._observe(slots, oracle.logits(point), inside) <= 0
        choose_points(crossed, x.lerp(point, _PULL_BACK), point)
