"""Small models that have really learnt something."""

import copy
import functools

import torch
from torch import nn

from fastcore_at.models import build_model
from fastcore_at.models.normalization import NORMALIZATIONS
from fastcore_at.training.splits import as_tensors
from tests.support.tiny import stripes


@functools.cache
def _trained(name, normalization):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = build_model(name, 4)
    model, (x, y) = NORMALIZATIONS[normalization].around(network), as_tensors(stripes(32))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    optimizer.zero_grad()
    return network.eval()


def trained_on_stripes(name="resnet8", normalization="none"):
    """The bare network, which expects its inputs normalised so."""
    return copy.deepcopy(_trained(name, normalization))
