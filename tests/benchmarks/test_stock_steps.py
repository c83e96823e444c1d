"""The race is fair only if each baseline computes what we compute."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.stock.methods import EPS, METHODS
from benchmarks.stock.step import EAGER_STEPS, StockStep, Tuning, make_sgd
from benchmarks.variants import BF16
from fastcore_at import make_step
from fastcore_at.attacks import Noise
from fastcore_at.methods import create_method
from fastcore_at.models import build_model

WIDE = replace(BF16, half=False)
# The same tracing and the same split of forward and backward as Inductor gets, without its C++ builds.
TRACED = replace(
    WIDE, compiler=functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False)
)


def small_model():
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4)]
    return nn.Sequential(*layers)


def batch(model, kind):
    """Labels that the model gets right before any attack, or wrong: they open and shut the gate."""
    x = torch.rand(16, 3, 8, 8, dtype=torch.float64)
    with torch.no_grad():
        logits = copy.deepcopy(model)(x)
    return x, logits.argmax(1) if kind == "right" else logits.argmin(1)


def assert_same_update(method, model, tuning, monkeypatch):
    starts, draw = [], Noise.around
    monkeypatch.setattr(Noise, "around", lambda *args, **kw: starts.append(draw(*args, **kw)) or starts[-1])
    twin = copy.deepcopy(model)
    ours = make_step(model, make_sgd(model), method)
    theirs = StockStep(method, twin, torch.empty(16, 3, 8, 8, dtype=torch.float64), tuning)
    theirs.method.start = lambda x: torch.empty_like(x).copy_(starts[-1])
    for number, kind in enumerate(("right", "wrong", "right", "right")):
        x, y = batch(model, kind)
        loss = ours(x, y)["loss"]
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(theirs(x, y), loss, rtol=1e-9, atol=0)
    same = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-11, check_stride=False)
    same(twin.state_dict(), model.state_dict())
    assert theirs.average_updates == ours.average_updates
    if method.startswith("law"):
        average = ours.averaged_state_dict()
        same(theirs.average, {name: value for name, value in average.items() if value.is_floating_point()})
    return int(ours.average_updates)


@pytest.mark.parametrize("tuning", [Tuning(), WIDE], ids=["plain", "channels-last"])
@pytest.mark.parametrize("method", METHODS)
def test_eager_baseline_takes_our_step(method, tuning, monkeypatch):
    assert_same_update(method, build_model("resnet8", 10).double(), tuning, monkeypatch)


@pytest.mark.parametrize("method", METHODS)
def test_compiled_baseline_takes_our_step_and_compiles_once(method, monkeypatch):
    torch.compiler.reset()
    updates = assert_same_update(method, small_model().double(), TRACED, monkeypatch)
    assert updates > 0 if method.startswith("law") else updates == 0
    if method == "law":
        assert updates < 4, "the gate never shut"


class Passes(TorchDispatchMode):
    """Counts the passes through the one convolution of `small_model`."""

    forward = to_images = to_weights = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.forward += func is torch.ops.aten.convolution.default
        if func is torch.ops.aten.convolution_backward.default:
            self.to_images += args[-1][0]
            self.to_weights += args[-1][1]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", METHODS)
def test_compiled_baseline_makes_no_spare_pass(method):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    passes = Passes()

    def counting(graph, _):
        def run(*args):
            with passes:
                return graph(*args)

        return make_boxed_func(run)

    torch.compiler.reset()
    compiler = functools.partial(torch.compile, backend=aot_autograd(fw_compiler=counting), fullgraph=True)
    x, y = torch.rand(4, 3, 8, 8), torch.arange(4)
    StockStep(method, small_model(), x, replace(BF16, compiler=compiler))(x, y)
    assert (passes.forward, passes.to_images, passes.to_weights) == create_method(method).passes()


def test_bf16_attack_sees_the_current_weights():
    model, x, y = small_model(), torch.rand(4, 3, 8, 8), torch.arange(4)
    method = StockStep("fgsm-rs", model, x, BF16).method
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_()
    method.loss(x, y)
    assert method.attack_loss(x, y) == method.training_loss(x, x, y)[0]
    assert not method.attack_loss(x, y).requires_grad


@pytest.mark.parametrize("method", METHODS)
def test_start_has_our_distribution(method):
    x = torch.full((64, 3, 8, 8), 0.5)
    theirs = StockStep(method, small_model(), x, Tuning()).method.start(x)
    settings = create_method(method)
    ours = settings.threat.start(x, settings.init, Noise(torch.tensor([0, 0])), settings.init_scale)
    shares = torch.tensor([0, 0.2, 0.4, 0.6, 0.8, 1])
    torch.testing.assert_close(theirs.quantile(shares), ours.quantile(shares), rtol=0, atol=0.05 * EPS)


@pytest.mark.gpu
def test_graph_takes_the_eager_step():
    model = small_model().double().cuda()
    twin, x = copy.deepcopy(model), torch.empty(16, 3, 8, 8, dtype=torch.float64, device="cuda")
    steps = [StockStep("law", model, x, WIDE), StockStep("law", twin, x, Tuning())]
    for step in steps:
        step.method.start = torch.clone
    for _ in range(EAGER_STEPS + 3):
        x, y = torch.rand_like(x), torch.randint(4, (16,), device="cuda")
        torch.testing.assert_close(*(step(x, y) for step in steps))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(steps[0].average, steps[1].average)
