"""The Python state of a model, all of which a trace freezes: structure, modes, hooks and attributes."""

import operator
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
own_hooks = operator.attrgetter(*_HOOKS)
_global_hooks = operator.attrgetter(*(f"_global{name}" for name in _HOOKS))
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_VALUES = frozenset({bool, int, float, str, type(None)})
_DEEPEST = 4


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling `module` runs more than its class's forward."""
    hooked = any(own_hooks(module)) or any(_global_hooks(torch_module))
    return hooked or "forward" in vars(module) or module._compiled_call_impl is not None


class Snapshot:
    """Two snapshots are equal, as are their keys, when a trace of the model would be the same."""

    def __init__(self, model: nn.Module) -> None:
        # While these live, no other object can take their ids.
        self._identified: list[object] = []
        self.modules = list(model.modules())
        self.key = tuple(map(self._of_module, self.modules))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def _of_module(self, module: nn.Module) -> tuple[object, ...]:
        """Runs for each layer at each step, so the common cases make no call."""
        state: list[object] = [id(module), type(module), is_intercepted(module)]
        for name, value in vars(module).items():
            if name not in _BOOKKEEPING:
                kind = type(value)
                is_plain = kind in _VALUES or (kind is tuple and _VALUES.issuperset(map(type, value)))
                state += name, value if is_plain else self._of(value, 0)
        for name, child in module._modules.items():
            state += name, id(child)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            state += name, None if tensor is None or nn.parameter.is_lazy(tensor) else tensor.shape
        return tuple(state)

    def _of(self, value: Any, depth: int) -> Hashable:
        if type(value) in _VALUES:
            return value
        if isinstance(value, Tensor) and depth == 0:
            # A module's own tensors are looked up by name at each call.
            return value.shape
        if depth < _DEEPEST:
            if isinstance(value, tuple | list | set):
                return tuple(self._of(item, depth + 1) for item in value)
            if isinstance(value, dict):
                return tuple((key, self._of(item, depth + 1)) for key, item in value.items())
        self._identified.append(value)
        # A configuration object's fields steer a forward as a module's own attributes do.
        is_record = depth == 0 and not callable(value) and hasattr(value, "__dict__")
        return id(value), self._of(vars(value), depth + 1) if is_record else None
