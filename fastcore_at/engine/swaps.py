"""Lends a model stand-ins for some of its tensors, for the length of one pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def copied_statistics(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """PyTorch's eval-mode backward reads the running statistics as they are by then, moved or not."""
    names = ("running_mean", "running_var")
    slots = [
        (m._buffers, name) for m in model.modules() for name in names if m._buffers.get(name) is not None
    ]
    return _swapped(slots, lambda originals: torch._foreach_mul(originals, 1))


def contiguous_filters(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    convolutions = (m for m in model.modules() if isinstance(m, nn.Conv2d))
    slots = [(m._parameters, "weight") for m in convolutions if "weight" in m._parameters]
    return _swapped(slots, lambda originals: [weight.contiguous() for weight in originals])


@contextlib.contextmanager
def _swapped(
    slots: Sequence[tuple[Any, str]], convert: Callable[[list[Tensor]], Sequence[Tensor]]
) -> Iterator[None]:
    """For the block, each (table, name) holds what `convert` makes of its tensor."""
    originals = [table[name] for table, name in slots]
    try:
        for (table, name), stand_in in zip(slots, convert(originals) if slots else (), strict=True):
            table[name] = stand_in
        yield
    finally:
        for (table, name), original in zip(slots, originals, strict=True):
            table[name] = original
