"""bf16 weight gradients on the CPU, where a convolution's input is narrower than its stride."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastcore_at as fat
from fastcore_at.engine.network import ModelNetwork
from tests.engine.fusion.support import Calls
from tests.support.tiny import sgd


class Functional(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(
            x, weight=self.weight, stride=self.stride[0], padding=self.padding, groups=self.groups
        )


def strided(kind=nn.Conv2d, kernel=3, stride=2, groups=1):
    layer = kind(16, 16, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))


def assert_right(gradients, exact):
    assert not gradients[exact == 0].any()
    assert (gradients - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("kind", [nn.Conv2d, Functional])
@pytest.mark.parametrize(
    "size, kernel, stride, groups", [((1, 1), 3, 2, 1), ((6, 1), 5, 2, 16), ((2, 2), 7, 3, 1)]
)
@pytest.mark.parametrize("way", ["standard", "grad-align", "beside"])
def test_the_weight_gradient_is_right(way, kind, size, kernel, stride, groups):
    start, x, y = strided(kind, kernel, stride, groups), torch.rand(8, 16, *size), torch.arange(8) % 4
    gradients = []
    for precision, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        model = copy.deepcopy(start)
        if way == "beside":
            F.cross_entropy(ModelNetwork(start, dtype).beside(model, x), y).backward()
        else:
            fat.make_loss(model, way, seed=0, precision=precision)(x, y).backward()
        gradients.append(model[0].weight.grad)
    assert_right(*gradients)


@pytest.mark.parametrize("width, dtype", [(1, torch.float32), (2, torch.bfloat16)])
def test_only_such_convolutions_leave_bf16(width, dtype):
    step = fat.make_step(model := strided(), sgd(model), "standard", precision="bf16")
    with Calls() as calls:
        step(torch.rand(8, 16, 1, width), torch.arange(8) % 4)
    assert [args[0].dtype for args in calls.of("convolution_backward")] == [dtype]
