"""Captures attack passes, on a model that its owner may be in the middle of training."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fastcore_at.engine import capture


@contextlib.contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def capture_attack(
    action: capture.Action, state: Sequence[Tensor], model: nn.Module, graphs: capture.CudaGraphs
) -> capture.Action:
    """`capture`, for an `action` that takes no gradient in the weights."""
    # A loss that awaits its backward pass has saved the running statistics, and the trials rewrite them.
    buffers = tuple(buffer for buffer in model.buffers() if not buffer.is_inference())
    with frozen(model), torch.autograd._unsafe_preserve_version_counter(buffers):
        return capture.capture(action, state, model, graphs, trains=False)
