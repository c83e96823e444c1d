"""A copy of the model's and the optimiser's state that a method can go back to."""

import torch
from torch import Tensor, nn


class Bookmark:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self.tensors: dict[str, Tensor] = {}

    def _live(self) -> dict[str, Tensor]:
        live = {f"model.{name}": value for name, value in self._model.state_dict().items()}
        for number, state in self._optimizer.state_dict()["state"].items():
            live |= {f"optimizer.{number}.{key}": value for key, value in state.items()}
        return {name: value for name, value in live.items() if isinstance(value, Tensor)}

    def keep(self) -> None:
        self.tensors = {name: tensor.clone() for name, tensor in self._live().items()}

    def revert(self) -> None:
        """In place, so that captured steps stay valid."""
        live = self._live()
        for name, tensor in self.tensors.items():
            live[name].copy_(tensor)
