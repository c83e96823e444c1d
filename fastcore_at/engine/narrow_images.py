"""Keeps clear of a fault in PyTorch's bf16 convolution on the CPU.

If the input is narrower than the stride, oneDNN leaves garbage in the weight gradient wherever the filter
meets only padding. A deep network on small images gets there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_CONVOLUTIONS = {getattr(torch, f"conv{kind}{axes}d") for kind in ("", "_transpose") for axes in (1, 2, 3)}


class NarrowImagesInFp32(TorchFunctionMode):
    """Under the CPU's bf16 autocast, such convolutions run in fp32. They are tiny."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not (func in _CONVOLUTIONS and _is_narrow(*args, **kwargs) and torch.is_autocast_enabled("cpu")):
            return func(*args, **kwargs)
        args, named = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        with torch.autocast("cpu", enabled=False):
            return func(*args, **named).bfloat16()


def _is_narrow(input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *_: Any, **__: Any) -> bool:
    return input.shape[-1] < (stride if isinstance(stride, int) else stride[-1])
