"""Penalties on how far a network's output moves between a reference batch and an adversarial one."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.kernels import lipschitz_ratio
from fastcore_at.kernels.layout import per_sample
from fastcore_at.kernels.lipschitz import Form
from fastcore_at.kernels.proof import full_precision
from fastcore_at.methods.network import Output

Name = Literal["none", "lipschitz", "lipschitz-paper", "guided", "nuclear", "logit-mse", "jensen-shannon"]

# Fewer leave small singular values short of 1: with 15 the gradient is off by a quarter.
_POLAR_ROUNDS = 25


class Regularizer(NamedTuple):
    term: Callable[[Output, Output, Tensor, Tensor], Tensor]
    """Of the two outputs and the two batches of images, the adversarial one first."""
    weight: float
    image_slope: Callable[[Output, Output, Tensor, Tensor], Tensor] | None = None
    """The part of the gradient in the adversarial images that does not pass through the network."""


def _lipschitz(form: Form) -> Callable[[Output, Output, Tensor, Tensor], Tensor]:
    return lambda adv, ref, x_adv, x_ref: lipschitz_ratio(
        adv.logits, ref.logits, adv.features, ref.features, x_adv, x_ref, form
    )


def _lipschitz_slope(adv: Output, ref: Output, x_adv: Tensor, x_ref: Tensor) -> Tensor:
    shift, ratio = x_adv - x_ref, _lipschitz("authors")(adv, ref, x_adv, x_ref)
    return shift * (-2 / shift.numel() * ratio / (shift.square().mean() + 0.125))


def _lipschitz_paper_slope(adv: Output, ref: Output, x_adv: Tensor, x_ref: Tensor) -> Tensor:
    shift = x_adv - x_ref
    distance = shift.square().sum(tuple(range(1, shift.ndim)))
    moved = (adv.logits - ref.logits).square().sum(1) + (adv.features - ref.features).square().sum(1)
    factor = torch.where(distance > 1e-12, -2 / len(shift) * moved / distance.square(), 0)
    return shift * per_sample(factor, shift)


def _guided(adv: Output, ref: Output, *_: Tensor) -> Tensor:
    return F.mse_loss(adv.logits.softmax(1), ref.logits.softmax(1), reduction="sum") / len(adv.logits)


def _nuclear(adv: Output, ref: Output, *_: Tensor) -> Tensor:
    """The sum of singular values, by way of the polar factor: a library SVD would wait for the host."""
    gap = adv.logits - ref.logits
    tall = gap if len(gap) >= gap.shape[1] else gap.T
    with torch.no_grad(), full_precision():
        polar = tall / (torch.linalg.matrix_norm(tall) + 1e-12)
        for _round in range(_POLAR_ROUNDS):
            polar = torch.addmm(polar, polar, polar.T @ polar, beta=1.5, alpha=-0.5)
    return (polar * tall).sum() / len(gap)


def _jensen_shannon(adv: Output, ref: Output, *_: Tensor) -> Tensor:
    both = torch.stack((adv.logits, ref.logits)).log_softmax(2)
    middle = both.logsumexp(0) - math.log(2)
    return (both.exp() * (both - middle)).sum() / (2 * len(adv.logits))


REGULARIZERS = {
    "lipschitz": Regularizer(_lipschitz("authors"), 12.0, _lipschitz_slope),
    "lipschitz-paper": Regularizer(_lipschitz("paper"), 14.0, _lipschitz_paper_slope),
    "guided": Regularizer(_guided, 10.0),
    "nuclear": Regularizer(_nuclear, 4.5),
    "logit-mse": Regularizer(lambda adv, ref, *_: F.mse_loss(adv.logits, ref.logits), 10.0),
    "jensen-shannon": Regularizer(_jensen_shannon, 100.0),
}
