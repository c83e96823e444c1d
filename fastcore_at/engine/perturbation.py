"""Adversarial weight perturbation, in a few launches over the flat weights."""

import torch
from torch import Tensor

from fastcore_at.engine.ranks import Ranks
from fastcore_at.engine.weights import ALIGNMENT, Flat, Layout
from fastcore_at.errors import InputError


class Perturbation:
    """An offset for the convolutions' and linear layers' weights, which `add` makes and `remove` undoes."""

    def __init__(self, layout: Layout, weights: Flat, ranks: Ranks) -> None:
        self._weights, self._offset, self._ranks = weights, layout.zeros(), ranks
        self.names = [
            name for name, view in weights.views.items() if view.ndim > 1 and name.endswith("weight")
        ]
        if not self.names:
            raise InputError("weight_perturbation needs a model with convolutions or linear layers.")
        self._spans = [layout.spans[name] for name in self.names]
        # No row of this length holds two tensors. The offset stays 0 in rows that none of ours owns.
        owners = torch.zeros(layout.size // ALIGNMENT, dtype=torch.int64, device="cpu")
        for number, span in enumerate(self._spans):
            owners[span.start // ALIGNMENT : span.stop // ALIGNMENT] = number
        self._owners = owners.to(layout.device)

    def add(self, gradients: dict[str, Tensor], share: float | Tensor, may_overflow: bool) -> None:
        """Move each tensor along its gradient, by `share` of its own length."""
        weights, offset = self._weights.values, self._offset.values
        if len(gradients) < len(self.names):
            offset.zero_()
        self._offset.fill(gradients)
        if self._ranks.joined:
            self._ranks.add_up(offset.mul_(self._ranks.share))
        if may_overflow:
            offset.nan_to_num_(0, 0, 0)
        parts = [flat[span] for flat in (weights, offset) for span in self._spans]
        lengths, slopes = torch.stack(torch._foreach_norm(parts)).chunk(2)
        factors = lengths * share / (slopes + 1e-20)
        offset.view(-1, ALIGNMENT).mul_(factors.index_select(0, self._owners)[:, None])
        weights.add_(offset)

    def remove(self) -> None:
        self._weights.values.sub_(self._offset.values)
