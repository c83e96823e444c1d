import copy

import torch
from torch import nn

from fastcore_at.models.resnet import BasicBlock, ResNet
from tests.evaluation.support import self_labelled
from tests.support.tiny import assert_same_state

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)


def normalize(x):
    mean, std = (x.new_tensor(values).view(1, 3, 1, 1) for values in (MEAN, STD))
    return (x - mean) / std


def problem(count=8, device="cpu", dtype=torch.float64, dropout=False, normalised=False):
    """A small ResNet that fuses, in eval mode, and images that it gets right."""
    model = ResNet(BasicBlock, 16, (16,), (1,), 5)
    if dropout:
        model = nn.Sequential(nn.Dropout(0.1), model)
    x, y = self_labelled(model, max(count, 8), device=device)
    if normalised:
        # Or the softmax saturates, and gradients are all rounding.
        head = list(model.modules())[-1]
        head.weight.data /= 10
        head.bias.data -= model(normalize(x)).mean(0).detach()
    return model.to(dtype), x[:count].to(dtype), y[:count]


def modes(model):
    return [module.training for module in model.modules()]


def on_copies(model, *calls):
    """Each call's result on its own copy of `model`, from one seed. They must leave the copies alike."""
    copies, results = [copy.deepcopy(model) for _ in calls], []
    for call, own in zip(calls, copies, strict=True):
        torch.manual_seed(1)
        results.append(call(own))
    for other in copies[1:]:
        assert modes(other) == modes(copies[0])
        assert_same_state(other.state_dict(), copies[0].state_dict(), 1e-7)
    return results


def assert_same(first, second, tolerance=1e-7):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)
