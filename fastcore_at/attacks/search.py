"""The form that every evaluation attack has: a batch of slots, each at its own step of its own run.

An iteration is the same operators whatever the slots' steps, works in place and reads nothing back. So one
graph serves a whole attack, and a slot can be given to another sample between any two iterations.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

from fastcore_at.attacks.losses import Loss, margins
from fastcore_at.attacks.oracle import Oracle, Slope
from fastcore_at.attacks.threat import Threat
from fastcore_at.kernels.layout import as_images, per_sample


def choose(condition: Tensor, new: Tensor, old: Tensor) -> None:
    """`old` takes the values of `new`, in place, in the samples where `condition` holds."""
    torch.where(per_sample(condition, old), new, old, out=old)


def choose_points(condition: Tensor, new: Tensor, old: Tensor) -> None:
    """The same for finite values. On the CPU `where` is not vectorised, and weights of 0 and 1 are exact."""
    if old.is_cpu:
        old.lerp_(new, per_sample(condition.to(old.dtype), old))
    else:
        choose(condition, new, old)


@dataclass
class Slots:
    """Every field has one row for each slot."""

    x: Tensor
    y: Tensor
    target: Tensor
    point: Tensor
    """The iterate that the model sees next."""
    step: Tensor
    witness: Tensor
    """Of the iterates inside the ball, the one with the lowest margin."""
    lowest: Tensor
    """That margin. The run has succeeded once it is not above 0."""
    unsound: Tensor
    """Whether some gradient or margin was of no use."""


S = TypeVar("S", bound=Slots)


@dataclass(frozen=True)
class Attack(ABC, Generic[S]):
    threat: Threat
    steps: int

    @property
    def iterations(self) -> int:
        """Calls of `advance` in a run: one for the start, and one for each step. Later ones are idle."""
        return self.steps + 1

    def begin(
        self, x: Tensor, y: Tensor, keys: Tensor, target: Tensor | None = None, start: Tensor | None = None
    ) -> S:
        """New runs on images `x`, whose memory format they keep. `keys` come from `sample_keys`."""
        x = as_images(x).clone()
        point = torch.empty_like(x).copy_(self.start(x, keys) if start is None else start).clamp_(0, 1)
        common = Slots(
            x=x,
            y=y.clone(),
            target=(y if target is None else target).clone(),
            point=point,
            step=torch.zeros_like(y),
            witness=x.clone(),
            lowest=x.new_full(y.shape, torch.inf),
            unsound=torch.zeros_like(y, dtype=torch.bool),
        )
        return self._extended(common, keys)

    def advance(self, slots: S, oracle: Oracle) -> None:
        with torch.no_grad():
            self._iterate(slots, oracle)
            slots.step += 1

    @abstractmethod
    def start(self, x: Tensor, keys: Tensor) -> Tensor:
        """The first point of each run, before it is clipped to [0, 1]."""

    def restart(self, x: Tensor, keys: Tensor) -> Tensor:
        """The same for a run that repeats an earlier one."""
        return self.start(x, keys)

    def _extended(self, common: Slots, keys: Tensor) -> S:
        """`common` with the attack's own state, if it has any."""
        return cast(S, common)

    @abstractmethod
    def _iterate(self, slots: S, oracle: Oracle) -> None: ...

    def _slope(self, slots: S, oracle: Oracle, loss: Loss) -> Slope:
        slope = oracle.slope(lambda logits: loss.values(logits, slots.y, slots.target), slots.point)
        slots.unsound |= ~slope.sound
        return slope

    def _observe(self, slots: S, logits: Tensor, inside: Tensor | None = None) -> Tensor:
        """Take note of the logits at `slots.point`, and return its margins."""
        margin = margins(logits, slots.y)
        slots.unsound |= ~(margin.abs() < torch.inf)
        margin = margin.nan_to_num(-torch.inf)
        closer = (margin < slots.lowest) & (slots.step < self.iterations)
        if inside is not None:
            closer &= inside
        choose_points(closer, slots.point, slots.witness)
        choose(closer, margin, slots.lowest)
        return margin
