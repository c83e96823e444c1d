"""Muon (Jordan et al., 2024): momentum whose every direction takes an equal step."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# Jordan et al.'s quintic, which takes singular values from near 0 to about 1 in five rounds.
_COEFFICIENTS, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_TINY = 1e-12


class Muon(torch.optim.Optimizer):
    """Orthogonalised steps for convolution filters, and Nesterov SGD for all other parameters.

    A filter moves by about `lr * filter_rate` of its length, and keeps that length: so it needs no weight
    decay, but does need a normalisation after it. torch.optim.Muon takes neither filters nor batches of them.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.2,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        filter_rate: float = 0.2,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "filter_rate": filter_rate}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            filters: dict[torch.Size, list[Tensor]] = defaultdict(list)
            others: list[Any] = []
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                (filters[parameter.shape] if parameter.ndim == 4 else others).append(parameter)
            for alike in filters.values():
                directions = self._directions(alike, [p.grad for p in alike], group["momentum"])
                _turn(alike, directions, group["lr"] * group["filter_rate"])
            if others:
                slopes = torch._foreach_add([p.grad for p in others], others, alpha=group["weight_decay"])
                directions = self._directions(others, list(slopes), group["momentum"])
                torch._foreach_add_(others, directions, alpha=-group["lr"])

    def _directions(self, parameters: list[Tensor], slopes: list[Any], momentum: float) -> list[Tensor]:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        velocities = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, slopes)
        return list(torch._foreach_add(slopes, velocities, alpha=momentum))


def _turn(filters: list[Tensor], directions: list[Tensor], share: float) -> None:
    """Filters of one shape step together."""
    views = [weight.movedim(1, -1) for weight in filters]
    weights = torch.stack(views).flatten(2)
    steps = orthogonalized(torch.stack([direction.movedim(1, -1) for direction in directions]).flatten(2))
    lengths = _lengths(weights)
    moved = weights.addcmul_(steps, lengths, value=-share / min(weights.shape[1:]) ** 0.5)
    moved *= lengths / _lengths(moved).clamp_min(_TINY)
    torch._foreach_copy_(views, list(moved.view(-1, *views[0].shape)))


def _lengths(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


def orthogonalized(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values brought to about 1, by Newton-Schulz rounds."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    values = matrices / _lengths(matrices).clamp_min(_TINY)
    if values.is_cuda and values.dtype == torch.float32:
        values = values.bfloat16()
    for _ in range(_ROUNDS):
        gram = values @ values.mT
        values = values.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), values, beta=linear)
    return values.to(matrices.dtype)
