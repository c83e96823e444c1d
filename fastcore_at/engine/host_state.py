"""Finds values that a step takes from the host. A graph would repeat them for ever."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastcore_at.engine.fusion import plain
from fastcore_at.engine.fusion.snapshot import Snapshot, own_hooks
from fastcore_at.kernels.fallback import FastPathError

# Most of a module's fields. Asking whether each is a tensor would slow every step.
_PLAIN = frozenset({OrderedDict, dict, set, tuple, bool, int, float, str, type(None)})


class Trace(TorchDispatchMode):
    """Each operator called, with all that a capture freezes of it but the addresses."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.calls: list[str] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace != "profiler":
            self.calls.append(f"{func}{tree_map_only(Tensor, self._describe, (args, kwargs or {}))}")
        return func(*args, **(kwargs or {}))

    def _describe(self, tensor: Tensor) -> object:
        host_scalar = tensor.device != self._device and tensor.is_cpu and tensor.ndim == 0
        return tensor.item() if host_scalar and tensor.is_floating_point() else tuple(tensor.shape)


class RepeatCheck:
    """Runs `action`. Raises if it keeps values on the host, or calls other operators than before."""

    def __init__(self, action: Callable[[], None], model: nn.Module, device: torch.device) -> None:
        self._action, self._model, self._device = action, plain(model), device
        self._calls: list[str] = []

    def __call__(self) -> None:
        before, attributes = Snapshot(self._model), dict(_attributes(self._model))
        with Trace(self._device) as trace:
            self._action()
        for (module, name), value in _attributes(self._model):
            was = attributes.get((module, name))
            if value is not was and (isinstance(value, Tensor) or value != was):
                raise FastPathError(
                    f"{type(module).__name__} assigns self.{name} at each call, which a replay would not."
                )
        if Snapshot(self._model) != before:
            raise FastPathError("the model changes a list, dict or object of its own at each call.")
        if self._calls and trace.calls != self._calls:
            changed = next(
                (now for now, was in zip(trace.calls, self._calls, strict=False) if now != was), "its end"
            )
            raise FastPathError(
                f"the step changes from call to call, at {changed[:200]}. Keep state in tensors."
            )
        self._calls = trace.calls


def _attributes(model: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], object]]:
    for module in model.modules():
        for name, value in (*vars(module).items(), *module._buffers.items()):
            if isinstance(value, int | float | str | Tensor):
                yield (module, name), value


def tf32_switches() -> Hashable:
    """A capture freezes these too."""
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision


def describe(model: nn.Module) -> Hashable:
    """All of a model that a capture freezes: its layers, their modes, settings and hooks, and addresses."""
    snapshot = Snapshot(plain(model))
    facts: list[object] = [snapshot]
    for module in snapshot.modules:
        facts += map(tuple, own_hooks(module))
        loose = [value for value in vars(module).values() if type(value) not in _PLAIN]
        for value in (*loose, *module._buffers.values(), *module._parameters.values()):
            if value is not None and isinstance(value, Tensor):
                facts += value.data_ptr(), value.stride(), value.requires_grad, *(value._backward_hooks or ())
    return tuple(facts)
