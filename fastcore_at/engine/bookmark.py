"""A copy of the model's and the optimiser's state that a method can go back to."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from fastcore_at.engine.ranks import Ranks

T = TypeVar("T")


class Bookmark:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self.tensors: dict[str, Tensor] = {}
        self._moves: list[str] = []

    def _live(self) -> dict[str, Tensor]:
        live = {f"model.{name}": value for name, value in self._model.state_dict().items()}
        for number, state in self._optimizer.state_dict()["state"].items():
            live |= {f"optimizer.{number}.{key}": value for key, value in state.items()}
        return {name: value for name, value in live.items() if isinstance(value, Tensor)}

    def follow(self, ranks: Ranks, decide: Callable[[], T]) -> T:
        """Rank 0 calls `decide`. The others then keep and revert as it did."""
        self._moves = []
        result, moves = ranks.lead(lambda: (decide(), self._moves))
        for move in () if ranks.leads else moves:
            getattr(self, move)()
        return result

    def keep(self) -> None:
        self._moves.append("keep")
        self.tensors = {name: tensor.clone() for name, tensor in self._live().items()}

    def revert(self) -> None:
        """In place, so that captured steps stay valid."""
        self._moves.append("revert")
        live = self._live()
        for name, tensor in self.tensors.items():
            live[name].copy_(tensor)
