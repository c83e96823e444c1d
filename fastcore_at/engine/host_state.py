"""Finds values that a step takes from the host. A graph would repeat them for ever."""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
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
    """Runs `action`, and raises if it draws on the host or calls other operators than it did before."""

    def __init__(self, action: Callable[[], None], device: torch.device) -> None:
        self._action, self._device = action, device
        self._calls: list[str] = []

    def __call__(self) -> None:
        before = self._generators()
        with Trace(self._device) as trace:
            self._action()
        if self._generators() != before:
            raise FastPathError("the step draws from the host's random numbers. Draw on the device.")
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
