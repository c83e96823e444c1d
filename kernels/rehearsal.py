"""Runs the GPU path on meta tensors, to see what it would launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fastcore_at.kernels.operator import NAMESPACE, OPERATORS

_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)


class Rehearsal(TorchDispatchMode):
    """Sends our operators to their Triton bodies, whose launches `launch.recording()` then collects.

    Subclasses see every stock operator, those inside the bodies too, by overriding `stock`.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace != NAMESPACE:
            return _as_cudnn_lays_out(func, args, self.stock(func, args, kwargs or {}))
        operator = OPERATORS[func.overloadpacket.__name__]
        with self:
            return (operator.triton if operator.accepts(*args) else operator.reference)(*args)

    def stock(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def _as_cudnn_lays_out(func: Any, args: Sequence[Any], result: Any) -> Any:
    """cuDNN answers channels-last inputs in kind. Meta convolutions do not, which would show as copies."""
    if func not in _CONVOLUTIONS or not (args[0].is_meta and args[0].ndim == 4 and args[0].stride(1) == 1):
        return result
    return tree_map_only(
        torch.Tensor,
        lambda t: torch.empty_like(t, memory_format=torch.channels_last) if t.ndim == 4 else t,
        result,
    )
