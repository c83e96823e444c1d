"""Looks at a model and its first images, to tell a method what its state must fit."""

import torch
from torch import Tensor, nn

from fastcore_at.attacks import Noise
from fastcore_at.engine.layout import refusing_shape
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
    method.threat.check_size(x[0].numel())
    network = ModelNetwork(model, x.dtype, None, features, fuse=False)
    with refusing_shape(x):
        output = network.constant(x[:2].clone(memory_format=torch.contiguous_format), mode="eval")
    classes, width = output.logits.shape[1], output.features.shape[1] if output.has_features else None
    method.confidence(classes)
    # Step -1 is one that no run reaches.
    noise = Noise(key.clone().index_fill_(0, key.new_ones(1), -1))
    return Task(tuple(x.shape[1:]), classes, batch_size, noise, x.dtype, width, samples)
