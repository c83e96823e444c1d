"""The fixed-step attack of which FGSM, PGD and the attacks of TRADES and MART are all cases."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastcore_at.attacks.multistep import away_from, climb
from fastcore_at.compat.views import Affine, View
from fastcore_at.kernels import l2_step, project, sign_step
from fastcore_at.kernels.layout import per_sample
from fastcore_at.kernels.perturb import Amount, Norm

Direction = Literal["away", "toward", "astray"]


class Given(NamedTuple):
    """All that may change from call to call under one graph."""

    x: Tensor
    start: Tensor
    eps: Amount
    step_size: Amount
    y: Tensor | None = None
    second_y: Tensor | None = None
    share: Amount | None = None
    """Of `y` in a mixup with `second_y`."""
    scale: Tensor | None = None
    shift: Tensor | None = None

    @property
    def affine(self) -> Affine | None:
        return None if self.scale is None or self.shift is None else Affine(self.scale, self.shift)


class Found(NamedTuple):
    point: Tensor
    losses: Tensor | None
    """The cross-entropy there, if the ascent is `scored`."""


@dataclass(frozen=True)
class Ascent:
    norm: Norm
    steps: int
    direction: Direction = "away"
    """From the labels, to them, or from the model's own clean prediction."""
    box_first: bool = False
    """Clip to [0, 1] before the ball, as TRADES does in L2."""
    scored: bool = False
    spare_pass: bool = False
    """One more forward pass in each step, which only moves running statistics."""

    def __call__(self, view: View, given: Given, stop_at: Tensor | None = None) -> Found:
        """With labels `stop_at`, a sample stays where it is first misclassified. That reads values back."""
        clean = view.logits(given.x).softmax(1) if self.direction == "astray" else None
        targets = functools.cache(lambda classes: _distribution(given, classes) if clean is None else clean)

        def slope(logits: Tensor) -> Tensor:
            away = away_from(targets(logits.shape[1]))(logits)
            return away.neg_() if self.direction == "toward" else away

        def move(point: Tensor, gradient: Tensor, _: Tensor) -> Tensor:
            if self.box_first:
                ahead = l2_step(point, gradient, given.x, given.step_size, torch.inf)
                return project(ahead, given.x, given.eps, "l2")
            step = sign_step if self.norm == "linf" else l2_step
            return step(point, gradient, given.x, given.step_size, given.eps)

        point = given.start
        for _ in range(self.steps):
            logits = view.logits(point) if self.spare_pass else None
            if stop_at is not None and logits is not None and (logits.argmax(1) != stop_at).all():
                break
            ahead, seen = climb(view, slope, point, 1, move, "train")
            if stop_at is not None:
                right = (seen if logits is None else logits).argmax(1) == stop_at
                if not right.any():
                    break
                ahead = torch.where(per_sample(right, point), ahead, point)
            point = ahead
        if not self.scored:
            return Found(point, None)
        logits = view.logits(point)
        shares = targets(logits.shape[1])
        # A class that is masked with -inf has no share, and must not turn the sum into NaN.
        return Found(point, -(logits.log_softmax(1).where(shares > 0, 0) * shares).sum(1))


def _distribution(given: Given, classes: int) -> Tensor:
    def one_hot(labels: Tensor | None) -> Tensor:
        assert labels is not None
        # By comparison, since a bad label must end in a message, not in a device-side assertion.
        return (labels[:, None] == torch.arange(classes, device=labels.device)).to(given.x.dtype)

    if given.share is None:
        return one_hot(given.y)
    return one_hot(given.y) * given.share + one_hot(given.second_y) * (1 - given.share)


def random_start(x: Tensor, eps: float, norm: Norm) -> Tensor:
    """PGD's, from PyTorch's generator and in the originals' order, so that a seed means what it did."""
    if norm == "linf":
        return torch.empty_like(x).uniform_(-eps, eps).add_(x).clamp_(0, 1)
    direction = torch.empty_like(x).normal_()
    length = per_sample(x.new_empty(len(x)).uniform_(0, 1) * eps / direction.flatten(1).norm(dim=1), x)
    return direction.mul_(length).add_(x).clamp_(0, 1)
