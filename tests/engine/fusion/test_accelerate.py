"""`accelerate` against the plain model, in float64 on the kernels' references."""

import copy
import pickle

import pytest
import torch
from torch import nn

from fastcore_at.engine.fusion import accelerate, explain, forced
from fastcore_at.models import Normalized, build_model
from tests.engine.fusion.support import (
    Calls,
    assert_same,
    check_accelerated,
    cross_entropy,
    images,
    unsettled,
)


@pytest.fixture
def model():
    return unsettled(build_model("resnet8", 5))


def without_gradients(model, x):
    with torch.no_grad():
        return [model(x)]


@pytest.mark.parametrize(
    "name",
    [
        "wrn-10-1",
        "torchvision:resnet18",
        "torchvision:regnet_y_400mf",
        "torchvision:mobilenet_v3_small",
        "torchvision:shufflenet_v2_x0_5",
        "torchvision:squeezenet1_1",
        "timm:resnet10t",
        "timm:test_efficientnet",
        "timm:test_byobnet",
        "timm:resnetv2_18",
    ],
)
def test_outputs_gradients_and_statistics_in_both_modes(name):
    model, x = unsettled(build_model(name, 7)), images(3, 3, 37, 43)
    # Dropout draws its mask in memory order.
    model, x = (item.to(memory_format=torch.channels_last) for item in (model, x))
    assert check_accelerated(model.train(), x, tolerance=1e-8)
    assert check_accelerated(model.eval(), x)
    assert check_accelerated(model.eval(), x, without_gradients)


def test_it_is_the_same_model(model):
    wrapped = Normalized(model, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)).double()
    fast = accelerate(wrapped)
    assert accelerate(fast) is fast
    assert list(fast.state_dict()) == list(wrapped.state_dict())
    assert list(nn.Sequential(fast).state_dict()) == list(nn.Sequential(wrapped).state_dict())
    assert list(map(id, fast.parameters())) == list(map(id, wrapped.parameters()))
    assert list(map(id, fast.buffers())) == list(map(id, wrapped.buffers()))
    assert not fast.eval().training and not wrapped.training and not model.bn1.training
    assert wrapped.train().training and fast.training
    assert check_accelerated(wrapped, images(), fast=fast)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))])
def test_a_copy_has_its_own_weights(model, duplicate):
    fast, x = accelerate(model.eval()), images()
    with forced():
        before = fast(x)
        twin = duplicate(fast)
        model.conv1.weight.data.zero_()
        assert torch.equal(twin(x), before) and not torch.equal(fast(x), before)


def test_nothing_goes_stale(model):
    fast, x = accelerate(model), images()
    changes = [
        lambda: None,
        lambda: model.conv1.weight.data.mul_(2),
        lambda: fast.load_state_dict(unsettled(build_model("resnet8", 5)).state_dict()),
        lambda: model.layer2.eval(),
        lambda: model.layer1.requires_grad_(False),
        lambda: setattr(model.bn1, "momentum", 0.5),
        lambda: setattr(model.conv1, "weight", nn.Parameter(torch.randn_like(model.conv1.weight))),
        lambda: setattr(fast, "linear", nn.Linear(64, 3).double()),
        lambda: model.to(memory_format=torch.channels_last),
        lambda: model.stage_names.insert(0, "layer1"),
        lambda: fast.eval().requires_grad_(False),
        lambda: model.bn1.running_mean.data.add_(1),
    ]
    for change in changes:
        change()
        assert check_accelerated(model, x, fast=fast)


@pytest.mark.parametrize("name", ["resnet8", "wrn-10-1"])
@pytest.mark.parametrize("training", [True, False])
def test_a_loss_that_needs_a_double_backward(name, training):
    def penalised(model, x):
        x, parameters = x.clone().requires_grad_(), list(model.parameters())
        loss = cross_entropy(model(x))
        slopes = torch.autograd.grad(loss, [x, parameters[0], parameters[-1]], create_graph=True)
        (loss + 100 * sum(slope.square().sum() for slope in slopes)).backward()
        return [*slopes, x.grad, *(p.grad for p in parameters), *model.buffers()]

    assert check_accelerated(unsettled(build_model(name, 5)).train(training), images(), penalised)


def test_it_follows_autocast(model):
    def run(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return [model(x)]

    assert check_accelerated(model.float(), images().float(), run, tolerance=0.05)


def test_inference_mode_and_transforms(model):
    fast, x = accelerate(model.eval()), images()
    with forced():
        with torch.inference_mode(), Calls() as calls:
            assert_same([fast(x)], [model(x)])
        assert_same(*([torch.func.grad(lambda x, m=m: m(x).sum())(x)] for m in (fast, model)))
    assert calls.fused()


def test_inputs_that_the_plain_model_refuses_are_refused_alike(model):
    fast = accelerate(model)
    with forced():
        with pytest.raises(RuntimeError, match="to have 3 channels"):
            fast(images(2, 4, 8, 8))
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            fast(images(1, 3, 4, 4))
        assert fast.eval()(images(0, 3, 8, 8)).shape == (0, 5)


def test_the_cpu_runs_the_plain_model(model):
    with Calls() as calls:
        accelerate(model.float())(images().float())
    assert calls.of("convolution") and not calls.fused()


def test_explain_names_layers_and_reasons():
    assert explain(build_model("resnet18", 10)) == explain(build_model("preactresnet18", 10)) == []
    assert explain(accelerate(build_model("torchvision:resnet18", 10))) == [
        ("maxpool", "MaxPool2d has no fused kernel")
    ]
    odd = nn.Sequential(nn.Conv2d(3, 12, 3), nn.Conv2d(12, 8, 3), nn.BatchNorm2d(8, momentum=None))
    assert explain(odd) == [
        ("0", "its channels are not a multiple of 8"),
        ("2", "its running statistics are not a moving average"),
    ]
