"""Finds values that a step takes from the host. A graph would repeat them for ever."""

import pickle
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastcore_at.kernels.fallback import FastPathError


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
    """Runs `action`. Raises if it draws or keeps values on the host, or calls other operators than before."""

    def __init__(self, action: Callable[[], None], model: nn.Module, device: torch.device) -> None:
        self._action, self._model, self._device = action, model, device
        self._calls: list[str] = []

    def __call__(self) -> None:
        before, attributes = self._generators(), dict(_attributes(self._model))
        with Trace(self._device) as trace:
            self._action()
        if self._generators() != before:
            raise FastPathError("the step draws from the host's random numbers. Draw on the device.")
        for (module, name), value in _attributes(self._model):
            was = attributes.get((module, name))
            if value is not was and (isinstance(value, Tensor) or value != was):
                raise FastPathError(
                    f"{type(module).__name__} assigns self.{name} at each call, which a replay would not."
                )
        if self._calls and trace.calls != self._calls:
            changed = next(
                (now for now, was in zip(trace.calls, self._calls, strict=False) if now != was), "its end"
            )
            raise FastPathError(
                f"the step changes from call to call, at {changed[:200]}. Keep state in tensors."
            )
        self._calls = trace.calls

    def _generators(self) -> bytes:
        of_torch = None if self._device.type == "cpu" else torch.get_rng_state().numpy()
        return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))


def _attributes(model: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], object]]:
    for module in model.modules():
        for name, value in (*vars(module).items(), *module._buffers.items()):
            if isinstance(value, int | float | str | Tensor):
                yield (module, name), value


def describe(model: nn.Module) -> Hashable:
    """All of a model that a capture freezes: its layers, their modes, settings and hooks, and addresses."""
    layers = ((id(m), *m._forward_hooks, *m._forward_pre_hooks, *m._backward_hooks) for m in model.modules())
    return *layers, *(
        value.data_ptr() if isinstance(value, Tensor) else value for _, value in _attributes(model)
    )
