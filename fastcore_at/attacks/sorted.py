"""An attack in which each sample has its own radius, step size and step count, and costs only its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastcore_at.attacks.multistep import Climbed, Passes, away_from
from fastcore_at.attacks.threat import Threat

# Longer than any step, and a power of two, so that whole multiples of it are exact.
_RATION = 2.0**20


@dataclass(frozen=True)
class Plan:
    """A value for each sample, and the bounds on `steps` that the host can count on."""

    eps: Tensor
    size: Tensor
    steps: Tensor
    fewest: int
    most: int


def sorted_climb(
    network: Passes, threat: Threat, targets: Tensor, x: Tensor, start: Tensor, plan: Plan
) -> Climbed:
    """Steps away from `targets`, in eval mode. The start of a sample with no steps must be in its ball.

    With the longest attacks first, the samples that still move are always a prefix of the batch.
    """
    steps, order = plan.steps.sort(descending=True, stable=True)
    counts = (steps > torch.arange(plan.most, device=x.device)[:, None]).sum(1)
    x, point = _reordered(x, order), _reordered(start, order)
    targets, eps, size = (values.index_select(0, order) for values in (targets, plan.eps, plan.size))
    # Clamping this to [0, size] masks a finished sample in fewer launches than a comparison would.
    allowance, zero = steps.to(x.dtype) * _RATION, x.new_zeros(())
    first_logits: list[Tensor] = []

    def step(count: int) -> None:
        gradient, logits = network.pullback(away_from(targets[:count]), point[:count], mode="eval")
        length = allowance[:count].clamp(zero, size[:count])
        allowance[:count].sub_(_RATION)
        point[:count].copy_(threat.step(point[:count], gradient, x[:count], length, eps=eps[:count]))
        if not first_logits:
            first_logits.append(logits)

    network.repeat(step, counts, len(x), plan.fewest)
    back = torch.empty_like(order).scatter_(0, order, torch.arange(len(x), device=x.device))
    return Climbed(_reordered(point, back), first_logits[0].index_select(0, back))


def _reordered(images: Tensor, order: Tensor) -> Tensor:
    """In the same memory format."""
    if images.is_contiguous():
        return images.index_select(0, order)
    return images.movedim(1, -1).index_select(0, order).movedim(-1, 1)
