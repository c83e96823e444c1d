"""The race is fair only if each baseline computes what we compute, and no more."""

import copy
import functools
import re
from collections import Counter, OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastcore_at.methods
from benchmarks.extent import steady_options
from benchmarks.stock import noise
from benchmarks.stock.methods import METHODS, las
from benchmarks.stock.methods.base import Batch
from benchmarks.stock.step import EAGER_STEPS, StockStep, Tuning, make_sgd
from benchmarks.variants import BF16
from fastcore_at import make_step
from fastcore_at.attacks import Noise
from fastcore_at.engine import loops
from fastcore_at.models import build_model
from tests.support.tape import NoSyncs, Tape
from tests.support.tiny import tiny_resnet

WIDE = replace(BF16, half=False)
SIZE, BATCHES, EPOCHS = 16, 2, 5
LEARNED = [name for name, method in METHODS.items() if issubclass(method, las.Learned)]
MASKED = [name for name, method in METHODS.items() if issubclass(method, las.Uniform)]
OWN_NETWORKS = {"sdi": "generator", "fuap": "head"} | dict.fromkeys(LEARNED, "strategy")
# One for each way of compiling an attack.
QUICK = ("law", "law-paper", "las-awp")


@pytest.fixture(autouse=True)
def _small_strategy_network(monkeypatch):
    monkeypatch.setattr(las.Learned, "widths", (4, 8))
    monkeypatch.setattr(las.Learned, "depth", 1)


def our_options(method):
    """LAS counts its period over the run and its baseline within the epoch, so it must divide an epoch."""
    if method not in LEARNED:
        return steady_options(method)
    return {
        "strategy_model": "tests.support.tiny:tiny_resnet",
        "strategy_every": min(METHODS[method].period, BATCHES),
    }


def each_method(quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.exhaustive) for name in METHODS]


def small_model():
    stage = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    layers = {"conv1": nn.Conv2d(3, 4, 3, bias=False), "layer1": stage, "flat": nn.Flatten()}
    return nn.Sequential(OrderedDict(layers, linear=nn.Linear(144, 4)))


def batch(model, right):
    """Labels that the model gets right before any attack, or wrong: they open and shut the gate."""
    x = (torch.rand(SIZE, 3, 8, 8, dtype=torch.float64) * 1.2 - 0.1).clamp(0, 1)
    with torch.no_grad():
        logits = copy.deepcopy(model)(x)
    return x, logits.argmax(1) if right else logits.argmin(1)


class Stream:
    """The same numbers, whether they are drawn batch by batch or for a whole training set."""

    def __init__(self):
        self._random = np.random.default_rng(0)

    def centred(self, kind, like):
        shape = tuple(like.shape)
        values = self._random.normal(size=shape) if kind == "normal" else self._random.uniform(-1, 1, shape)
        return torch.empty_like(like).copy_(torch.tensor(np.sign(values) if kind == "bernoulli" else values))

    def shares(self, like, *shape):
        return (self.centred("uniform", like.new_empty(shape)) + 1) / 2

    def around(self, x, kind, scale, box=True):
        # ATTA's canvases have their channels last.
        values = self.centred(kind, x.mT).mT if x.ndim == 3 else self.centred(kind, x)
        return (x + scale * values).clamp(0, 1) if box else x + scale * values


class Convolutions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.images = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            self.images["forward"] += len(args[0])
        if func is torch.ops.aten.convolution_backward.default:
            self.images["to images"] += len(args[0]) * args[-1][0]
            self.images["to weights"] += len(args[0]) * args[-1][1]
        return func(*args, **(kwargs or {}))


def build_pair(method, tuning, monkeypatch, fuse):
    """Our step and the baseline, on the same weights and the same noise."""
    our_noise, their_noise = Stream(), Stream()
    monkeypatch.setattr(Noise, "around", staticmethod(our_noise.around))
    monkeypatch.setattr(noise, "centred", their_noise.centred)
    monkeypatch.setattr(noise, "shares", their_noise.shares)
    if method in MASKED:
        # Then our attack does the masked loop's work, and the two can be compared pass for pass.
        monkeypatch.setattr(loops, "schedule", lambda counts, size: [size] * len(counts))
    model = (tiny_resnet() if fuse else small_model()).double()
    x = torch.zeros(SIZE, 3, 8, 8, dtype=torch.float64)
    twin, extent = copy.deepcopy(model), {"samples": SIZE * BATCHES, "batches_per_epoch": BATCHES}
    ours = make_step(
        model, make_sgd(model), method, fuse=fuse, epochs=EPOCHS, **extent, **our_options(method)
    )
    ours.begin(x, SIZE)
    theirs = StockStep(method, twin, x, SIZE * BATCHES, tuning)
    for their_tensor, our_tensor in zip(*own_networks(method, theirs, ours), strict=True):
        their_tensor.copy_(our_tensor)
    return ours, theirs, twin


def own_networks(method, theirs, ours):
    if not (name := OWN_NETWORKS.get(method)):
        return [], []
    state = ours.state_dict()
    keys = [
        key for key in state if key.startswith(f"method.{name}.") and not re.search(r"\.(adam|sgd)\.", key)
    ]
    return list(getattr(theirs.method, name).state_dict().values()), [state[key] for key in keys]


def noting_rewards(method):
    """The gradient's clip hides a reward's size from the strategy's weights."""
    rewards, reward = [], method.reward
    method.reward = lambda *args: rewards.append(reward(*args)) or rewards[-1]
    return rewards


def assert_same_run(method, tuning, monkeypatch, their_work=None, fuse=False):
    """From the first epoch, with its resets, until every term is on."""
    ours, theirs, twin = build_pair(method, tuning, monkeypatch, fuse)
    rewards = noting_rewards(theirs.method) if method in LEARNED else None
    our_work, counted = Convolutions(), their_work or Convolutions()
    for epoch in range(3):
        theirs.begin_epoch(epoch, EPOCHS)
        order = torch.randperm(SIZE * BATCHES) if epoch else torch.arange(SIZE * BATCHES)
        for number, index in enumerate(order.chunk(BATCHES)):
            x, y = batch(twin, right=(epoch, number) != (0, 1))
            # Our first step also probes the model.
            if (epoch, number) == (0, 1):
                our_work.images.clear()
                counted.images.clear()
            with our_work:
                loss = ours(x, y, index)["loss"]
            stance = "fail_on_recompile" if epoch else "default"
            with torch.compiler.set_stance(stance) if their_work else counted:
                torch.testing.assert_close(theirs(x, y, index), loss, rtol=1e-9, atol=0)
    same = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-11, check_stride=False)
    same(twin.state_dict(), ours.model.state_dict())
    same(*own_networks(method, theirs, ours))
    if rewards is not None:
        assert ours.state_dict()["method.rewards"].tolist() == pytest.approx(
            [float(sum(rewards)), len(rewards)]
        )
    assert theirs.method.averaging == ours.method.averaging
    if theirs.average:
        average = ours.averaged_state_dict()
        same(theirs.average, {name: value for name, value in average.items() if value.is_floating_point()})
    if ours.method.averaging == "auto-ema":
        assert theirs.average_updates == ours.average_updates
    if fuse:
        return
    assert method != "law" or 0 < theirs.average_updates < 3 * BATCHES, "the gate must both open and shut"
    assert counted.images.total() and counted.images <= our_work.images, "the baseline makes a spare pass"


def test_every_method_has_a_baseline():
    assert list(METHODS) == list(fastcore_at.methods.METHODS)


@pytest.mark.parametrize("method", METHODS)
def test_period_is_that_of_our_programs(method):
    ours, period = fastcore_at.methods.create_method(method), METHODS[method].period
    programs = [ours.program(fastcore_at.methods.Clock(300 + batch, 100, EPOCHS)) for batch in range(100)]
    assert [name == programs[0] for name in programs] == [batch % period == 0 for batch in range(100)]


def test_the_strategy_network_is_as_large_as_ours(monkeypatch):
    monkeypatch.undo()
    with torch.device("meta"):
        theirs = StockStep("las-at", small_model(), torch.empty(4, 3, 8, 8), 4, Tuning()).method.strategy
        ours = fastcore_at.methods.create_method("las-at")
        expected = build_model(ours.strategy_model, ours.heads().width)
    assert [weight.shape for weight in theirs.parameters()] == [
        weight.shape for weight in expected.parameters()
    ]


@pytest.mark.parametrize("tuning", [Tuning(), WIDE], ids=["plain", "channels-last"])
@pytest.mark.parametrize("method", METHODS)
def test_eager_baseline_takes_our_steps(method, tuning, monkeypatch):
    assert_same_run(method, tuning, monkeypatch)


@pytest.mark.parametrize("method", each_method(("law", "slat", "gat")))
def test_baseline_takes_our_fused_steps_on_a_resnet(method, monkeypatch):
    assert_same_run(method, WIDE, monkeypatch, fuse=True)


def tracing(tuning, work):
    """The same tracing and the same split of forward and backward as Inductor gets, without its builds."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.debugging import aot_eager

    def counting(graph, _):
        def run(*args):
            with work:
                return graph(*args)

        return make_boxed_func(run)

    torch.compiler.reset()
    backend = functools.partial(aot_eager, fw_compiler=counting, bw_compiler=counting)
    compiler = functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
    return replace(tuning, compiler=compiler)


@pytest.mark.parametrize("method", each_method(QUICK))
def test_compiled_baseline_takes_our_steps_and_compiles_once(method, monkeypatch):
    work = Convolutions()
    assert_same_run(method, tracing(WIDE, work), monkeypatch, work)


def bf16_step(method, tuning=BF16):
    torch.manual_seed(0)
    model, inputs = small_model(), (torch.rand(4, 3, 8, 8), torch.arange(4), torch.arange(4))
    step = StockStep(method, model, inputs[0], 4, tuning)
    step.begin_epoch(0, EPOCHS)
    return step, model, inputs


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", METHODS)
def test_baseline_traces_as_on_a_gpu_with_its_noise_and_autocast(method, monkeypatch):
    step, _, inputs = bf16_step(method, tracing(BF16, Convolutions()))
    monkeypatch.setattr(step.method, "compiles_noise", True)
    assert all(step(*inputs).isfinite() for _ in range(2))


@pytest.mark.parametrize("method", METHODS)
def test_baseline_can_be_captured(method):
    """No step waits for the device, and a recording of each program takes the steps of later epochs."""
    (step, model, inputs), tapes = bf16_step(method), [Tape(), Tape()]
    twin_step, twin, _ = bf16_step(method)

    def run_epoch(step, epoch, actions):
        torch.manual_seed(epoch)
        step.begin_epoch(epoch, EPOCHS)
        for action in actions:
            action()

    def record(tape):
        with NoSyncs(), tape:
            step(*inputs)

    for epoch in range(3):
        run_epoch(twin_step, epoch, [functools.partial(twin_step, *inputs)] * 2)
    run_epoch(step, 0, [functools.partial(step, *inputs)] * 2)
    run_epoch(step, 1, [functools.partial(record, tape) for tape in tapes])
    run_epoch(step, 2, [tape.replay for tape in tapes])
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_bf16_attack_sees_the_current_weights():
    step, model, (x, y, index) = bf16_step("fgsm-rs")
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_()
    step.method.loss(Batch(x, y, index, True))
    attack_loss, _ = step.method.attack_pass(x, y)
    assert attack_loss == step.method.training_loss(x, x, y).value
    assert not attack_loss.requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("method", each_method(("law", "gat", "fuap", "las-awp")))
def test_graphs_take_the_eager_steps(method):
    x, index = torch.empty(SIZE, 3, 8, 8, dtype=torch.float64, device="cuda"), torch.arange(SIZE).cuda()
    models, steps = [], []
    for graph in (True, False):
        torch.manual_seed(0)
        models.append(small_model().double().cuda())
        steps.append(StockStep(method, models[-1], x, SIZE, replace(WIDE, graph=graph)))
    for epoch in range(EAGER_STEPS + 3):
        batches, losses = [(torch.rand_like(x), torch.randint_like(index, 4)) for _ in range(2)], []
        for step in steps:
            torch.manual_seed(epoch)
            step.begin_epoch(epoch, 10)
            losses.append([step(*pair, index).item() for pair in batches])
        assert losses[0] == pytest.approx(losses[1])
    torch.testing.assert_close(*(model.state_dict() for model in models))
    torch.testing.assert_close(*(step.average for step in steps))
