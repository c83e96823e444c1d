"""A method's own state, which can be loaded before the first batch has given it its shapes."""

from collections.abc import Mapping

from torch import Tensor

from fastcore_at.errors import InputError
from fastcore_at.methods import State
from fastcore_at.methods.state import tensors_of

PREFIX = "method."


class MethodState:
    def __init__(self, waiting: Mapping[str, Tensor] | None = None) -> None:
        self.values: State | None = None
        self._waiting = dict(waiting or {})

    def adopt(self, values: State) -> None:
        """Take what `create_state` has made, and fill it with what was loaded before."""
        if self._waiting:
            _fill(_named(values), self._waiting)
        self.values, self._waiting = values, {}

    def tensors(self) -> dict[str, Tensor]:
        """By their names in a state dict. Not copies."""
        return self._waiting if self.values is None else _named(self.values)

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Takes the method's part of a state dict."""
        own = {name: tensor for name, tensor in saved.items() if name.startswith(PREFIX)}
        if self.values is None:
            self._waiting = {name: tensor.clone() for name, tensor in own.items()}
        else:
            _fill(self.tensors(), own)


def check_fit(state: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    ours, theirs = ({(name, tensor.shape) for name, tensor in each.items()} for each in (state, saved))
    if differing := sorted(ours ^ theirs):
        raise InputError(
            f"The saved state is of another model, method, data or precision: see {differing[0][0]}."
        )


def _named(values: State) -> dict[str, Tensor]:
    return {PREFIX + name: tensor for name, tensor in tensors_of(values).items()}


def _fill(state: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    check_fit(state, saved)
    for name, tensor in state.items():
        tensor.copy_(saved[name])
