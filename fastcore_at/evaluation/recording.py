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


class _LayersOnly(nn.Module):
    """`capture` renews the gradient accumulators of the parameters that it sees. DDP's hooks are on those."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return iter(())


def capture_attack(
    action: capture.Action, state: Sequence[Tensor], model: nn.Module, graphs: capture.CudaGraphs
) -> capture.Action:
    """`capture`, for an `action` that takes no gradient in the weights."""
    # A loss that awaits its backward pass has saved the running statistics, and the trials rewrite them.
    buffers = tuple(buffer for buffer in model.buffers() if not buffer.is_inference())
    with frozen(model), torch.autograd._unsafe_preserve_version_counter(buffers):
        return capture.capture(action, state, _LayersOnly(model), graphs)
