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


def linear(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 6 * 6, num_classes))


def linear_problem(eps):
    """A five-class model, images, labels, and who is robust in Linf by the closed form."""
    model, x = linear(5).eval(), 0.1 + 0.8 * torch.rand(12, 3, 6, 6)
    weight = model[1].weight.detach()
    x[::2] = 0.5 + 0.3 * weight[torch.arange(6) % 5].sign().view(6, 3, 6, 6)
    logits = model(x).detach()
    y = logits.argmax(1)
    y[1] = (y[1] + 1) % 5
    lead = logits.gather(1, y[:, None]) - logits - eps * (weight[y, None] - weight).abs().sum(2)
    robust = (lead.scatter(1, y[:, None], 1) > 0).all(1)
    assert 0 < robust.sum() < 11
    return model, x, y, robust
