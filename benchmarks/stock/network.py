"""A classifier that also returns its features, and its frozen twin for attacks."""

import copy

import torch
from torch import Tensor, nn

Output = tuple[Tensor, Tensor]
"""Logits and features."""


class Classifier(nn.Module):
    """Shares the tensors of `model`, which must end in a Linear. `half` turns bf16 autocast on."""

    def __init__(self, model: nn.Module, half: bool) -> None:
        super().__init__()
        head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        self.body = _rebuilt(model, {id(head): nn.Identity()})
        self.head, self.autocasts = head, half

    def forward(self, *batches: Tensor) -> list[Output]:
        """One pass a batch. They share an autocast scope, so that each weight is cast once."""
        dtype, outputs = batches[0].dtype, []
        with torch.autocast(batches[0].device.type, torch.bfloat16, enabled=self.autocasts):
            for batch in batches:
                features = self.body(batch)
                outputs.append((self.head(features), features))
        return [(logits.to(dtype), features.to(dtype)) for logits, features in outputs]


class Frozen:
    """`network` is the same network with constant weights, or a compiled attack would find their gradients.

    Under autocast it keeps bf16 weights, so that ten attack passes do not cast them ten times.
    """

    def __init__(self, live: Classifier) -> None:
        cast = [m for m in live.modules() if live.autocasts and isinstance(m, nn.Conv2d | nn.Linear)]
        sources = [weight for module in cast for weight in module.parameters()]
        self._sources = [weight.detach() for weight in sources]
        self._copies = [weight.bfloat16() for weight in self._sources]
        constants = {id(weight): weight.detach() for weight in live.parameters()}
        constants.update(zip(map(id, sources), self._copies, strict=True))
        self.network = _rebuilt(live, {key: nn.Parameter(value, False) for key, value in constants.items()})

    def refresh(self) -> None:
        if self._copies:
            torch._foreach_copy_(self._copies, self._sources)


def _rebuilt(model: nn.Module, replacements: dict[int, object]) -> nn.Module:
    """New modules round the same tensors, but for `replacements`, which go by id."""
    shared: dict[int, object] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, shared | replacements)
