"""Brings the fused layers' parameter gradients back to autograd, all at once.

Regions do not take the parameters as inputs. They take one empty *token* that stands for them all, and leave
their gradients in its `Deposits`. Autograd reaches it after the last region of every pass that used it.
There the second stream is joined, and the deposits are cast and summed in a few launches.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore_at.engine.fusion.overlap import Overlap

Receiver = Callable[[Sequence[Tensor], Overlap], None]
_receivers: dict[int, Receiver] = {}


@contextlib.contextmanager
def diverted(parameter: Tensor, receiver: Receiver) -> Iterator[None]:
    """Its deposits go to `receiver` as they are made, not to autograd. They may be read after a join."""
    _receivers[id(parameter)] = receiver
    try:
        yield
    finally:
        del _receivers[id(parameter)]


class Deposits:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, self.overlap = parameters, Overlap()
        self._positions = {id(parameter): position for position, parameter in enumerate(parameters)}
        # By backward call, so that one which failed half way leaves nothing to the next.
        self._left: dict[int, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def wants(self, parameter: Tensor | None) -> bool:
        return id(parameter) in self._positions

    def add(self, parameter: Tensor | None, *gradients: Tensor) -> None:
        if self.wants(parameter) and id(parameter) in _receivers:
            _receivers[id(parameter)](gradients, self.overlap)
        elif self.wants(parameter):
            self._left[torch._C._current_graph_task_id()][self._positions[id(parameter)]] += gradients

    def collect(self) -> list[Tensor | None]:
        self.overlap.join()
        left = self._left.pop(torch._C._current_graph_task_id(), {})
        if torch.is_grad_enabled():
            totals = {position: torch.stack(parts).sum(0) for position, parts in left.items()}
        else:
            totals = self.totals(left)
        return [totals.get(position) for position in range(len(self.parameters))]

    def totals(self, left: dict[int, list[Tensor]]) -> dict[int, Tensor]:
        totals: dict[int, Tensor] = {}
        for turn in range(max(map(len, left.values()), default=0)):
            parts = {position: parts[turn] for position, parts in left.items() if turn < len(parts)}
            cast = _copied_like([self.parameters[position] for position in parts], list(parts.values()))
            if turn == 0:
                totals = dict(zip(parts, cast, strict=True))
            else:
                torch._foreach_add_([totals[position] for position in parts], cast)
        return totals


def _copied_like(parameters: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
    """One launch a type. A single pair that differs in layout would make `_foreach_copy_` launch for each."""
    copies = [torch.empty_like(parameter) for parameter in parameters]
    batches: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for copy, gradient in zip(copies, gradients, strict=True):
        order = sorted(range(copy.ndim), key=copy.stride, reverse=True)
        target, source = copy.permute(order), gradient.permute(order)
        if source.is_contiguous():
            batches[source.dtype].append((target.view(-1), source.view(-1)))
        else:
            copy.copy_(gradient)
    for pairs in batches.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
    return copies


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deposits: Deposits, *parameters: Tensor) -> Tensor:
        ctx.deposits = deposits
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.deposits.collect()


def token_for(deposits: Deposits) -> Tensor:
    return _Collect.apply(deposits, *deposits.parameters)
