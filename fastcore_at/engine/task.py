"""Looks at a model and its first images, to tell a method what its state must fit."""

from torch import Tensor, nn

from fastcore_at.attacks import Noise
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.methods import Method, Task


def task_for(
    model: nn.Module,
    method: Method,
    x: Tensor,
    key: Tensor,
    features: str,
    batch_size: int,
    samples: int | None,
) -> Task:
    output = ModelNetwork(model, x.dtype, None, features, fuse=False).constant(x[:2], mode="eval")
    classes, width = output.logits.shape[1], output.features.shape[1] if output.has_features else None
    method.confidence(classes)
    # Step -1 is one that no run reaches.
    noise = Noise(key.clone().index_fill_(0, key.new_ones(1), -1))
    return Task(tuple(x.shape[1:]), classes, batch_size, noise, x.dtype, width, samples)
