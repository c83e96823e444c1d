"""Attacks of many steps, on a loss that is given by its slope in the logits."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Mode = Literal["train", "eval"]

Slope = Callable[[Tensor], Tensor]
"""From logits to the gradient in them of each sample's own loss."""

Move = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From a point, its gradient and its logits to the next point."""


class Passes(Protocol):
    """What these attacks need of a network."""

    def pullback(self, slope: Slope, images: Tensor, *, mode: Mode = "train") -> tuple[Tensor, Tensor]:
        """An attack pass: the gradient in `images` of the summed loss with this `slope`, and the logits.

        Mode "train" leaves each layer's mode as it is; "eval" uses running statistics and no dropout.
        """

    def repeat(self, step: Callable[[int], None], counts: Tensor, size: int, sure: int = 1) -> None:
        """Call `step(n)` once for each of the falling `counts` above 0, with n from that count to `size`.

        The first `sure` calls, and always the first, are made with `size` whatever their counts. The others
        must do the same at each call with one n, and leave their results in tensors that existed before.
        """


class Climbed(NamedTuple):
    point: Tensor
    first_logits: Tensor


def away_from(targets: Tensor) -> Slope:
    """The slope of the cross-entropy with, or the KL divergence from, these distributions."""
    return lambda logits: logits.softmax(1).sub_(targets)


def toward_runner_up(true: Tensor) -> Slope:
    """The slope of C&W's margin, for one-hot labels."""

    def slope(logits: Tensor) -> Tensor:
        runner_up = torch.where(true > 0, -torch.inf, logits).argmax(1, keepdim=True)
        return true.neg().scatter_(1, runner_up, 1.0)

    return slope


def climb(network: Passes, slope: Slope, start: Tensor, steps: int, move: Move, mode: Mode) -> Climbed:
    gradient, first_logits = network.pullback(slope, start, mode=mode)
    point = move(start, gradient, first_logits)
    for _ in range(steps - 1):
        point = move(point, *network.pullback(slope, point, mode=mode))
    return Climbed(point, first_logits)
