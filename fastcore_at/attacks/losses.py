"""What the attacks maximise: one value for each sample, from its logits, label and target."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

DLR_CLASSES = 4
"""The fewest classes for which the targeted DLR loss is defined."""


@dataclass(frozen=True)
class Loss:
    values: Callable[[Tensor, Tensor, Tensor], Tensor]
    targeted: bool = False
    zero: float = 0.0
    """The value that stands for 0 of the published loss, where `values` is a rising function of that."""


def margins(logits: Tensor, y: Tensor) -> Tensor:
    """The true class's lead. A sample is right only if this is above 0, so ties and NaN are wrong."""
    return _of(logits, y) - _others(logits, y).amax(1)


def ranked_targets(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """For each sample, the `count` likeliest wrong classes, the likeliest first."""
    order = logits.argsort(dim=1, descending=True, stable=True)
    return order[order != y[:, None]].view(len(y), -1)[:, :count]


def _of(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _others(logits: Tensor, y: Tensor) -> Tensor:
    return logits.scatter(1, y[:, None], -torch.inf)


def _log_odds_against(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy is the softplus of this. Its gradient points the same way, and never underflows."""
    return _others(logits, y).logsumexp(1) - _of(logits, y)


def _deficit(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    return -margins(logits, y)


def _target_lead(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    return _of(logits, target) - _of(logits, y)


def _unmasked(logits: Tensor) -> Tensor:
    """Classes that are masked with -inf would make DLR's ratio 0 or NaN, and leave it no gradient."""
    return logits.masked_fill(logits.isneginf(), -1e9)


def _dlr(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    logits = _unmasked(logits)
    first, _, third = logits.topk(3).values.unbind(1)
    return -margins(logits, y) / (first - third + 1e-12)


def _targeted_dlr(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    logits = _unmasked(logits)
    first, _, third, fourth = logits.topk(DLR_CLASSES).values.unbind(1)
    return _target_lead(logits, y, target) / (first - (third + fourth) / 2 + 1e-12)


CROSS_ENTROPY = Loss(_log_odds_against, zero=-torch.inf)
MARGIN = Loss(_deficit)
DLR = Loss(_dlr)
TARGETED_MARGIN = Loss(_target_lead, targeted=True)
TARGETED_DLR = Loss(_targeted_dlr, targeted=True)


def targeted_loss(classes: int) -> Loss:
    return TARGETED_DLR if classes >= DLR_CLASSES else TARGETED_MARGIN
