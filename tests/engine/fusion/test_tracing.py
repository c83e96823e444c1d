"""Models whose meaning a careless trace would change."""

import builtins
import random
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fastcore_at.engine.fusion import accelerate, explain, forced, fuser
from fastcore_at.kernels.fallback import FastPathError
from tests.engine.fusion.support import check_accelerated, images, one_pass, unsettled


class Net(nn.Module):
    """A stem, and a `body` given as a function of the model and the stem's output."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.norm, self.other_norm, self.body = nn.BatchNorm2d(8), nn.BatchNorm2d(8), body
        self.offset, self.linear = nn.Parameter(torch.randn(1, 8, 1, 1)), nn.Linear(8, 3)
        for name, value in attributes.items():
            setattr(self, name, value)
        unsettled(self)

    def forward(self, x):
        return self.body(self, self.stem(x))


def renamed_then_added_to(net, x):
    alias = out = net.conv(x)
    out += x
    return net.norm(alias) + out


def viewed_then_activated(net, x):
    view = x.transpose(2, 3)
    F.relu(x, inplace=True)
    return view * 2


def activated_for_its_effect(net, x):
    before = net.conv(x.clone())
    x.relu_()
    return net.norm(x) + before


def scaled_in_place(net, x):
    alias = out = net.norm(x)
    out *= 3
    out[:, 0] = 1
    return net.conv(alias)


def with_two_results(net, x):
    pooled = x.mean((-2, -1))
    return torch.cat([net.linear(pooled), pooled, net.conv(x).mean([2, 3], keepdim=True).flatten(1)], 1)


BODIES = {
    "renamed": renamed_then_added_to,
    "viewed": viewed_then_activated,
    "effect": activated_for_its_effect,
    "scaled": scaled_in_place,
    "two results": with_two_results,
    "broadcast": lambda net, x: F.relu(net.norm(x) + net.offset),
    "pooled add": lambda net, x: x + F.adaptive_avg_pool2d(net.conv(x), 1),
    "doubled": lambda net, x: F.silu(x + x) + torch.add(x, net.conv(x), alpha=2) + 1,
    "shared conv": lambda net, x: net.norm(net.conv(net.conv(x).relu())) + net.conv(x),
    "shared norm": lambda net, x: net.norm(net.conv(net.norm(x))),
    "two norms of one value": lambda net, x: F.silu(net.norm(x) + net.other_norm(x)) + x,
    "norm of a norm": lambda net, x: net.other_norm(net.norm(x)).relu().relu(),
    "view": lambda net, x: net.norm(x).view(x.size(0), -1),
    "by mode": lambda net, x: net.conv(x) if net.training else net.norm(F.dropout(x, training=net.training)),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_awkward_graphs_keep_their_results(body):
    net, x = Net(body), images()
    fast, fused = accelerate(net), 0
    for training, learning in [(True, True), (False, True), (False, False), (True, False)]:
        fused += check_accelerated(net.train(training).requires_grad_(learning), x, fast=fast)
    assert fused or body is BODIES["pooled add"]


def counting(net, x):
    net.calls += 1
    return x * net.calls


def without_gradients(net, x):
    with torch.no_grad():
        constant = net.conv(x)
    return x * constant


UNTRACEABLE = {
    "control flow": (lambda net, x: x if x.sum() > 0 else -x, "control flow"),
    "counter": (counting, "changes its own attributes"),
    "list": (lambda net, x: net.seen.append(1) or x * len(net.seen), "changes its own attributes"),
    "Python's random": (lambda net, x: x * random.random(), "random numbers"),
    "torch's random": (lambda net, x: x * torch.rand(()), "does not depend on its input"),
    "isinstance": (lambda net, x: net.norm(x) if isinstance(x, torch.Tensor) else x[0], "tests the type"),
    "is_tensor": (lambda net, x: net.norm(x) if torch.is_tensor(x) else x[0], "tests the type"),
    "no_grad": (without_gradients, "gradients on or off"),
}


@pytest.mark.parametrize(("body", "reason"), UNTRACEABLE.values(), ids=UNTRACEABLE)
def test_a_model_without_a_faithful_graph_runs_plain(body, reason):
    def twice(model, x):
        random.seed(0)
        torch.manual_seed(0)
        return [model(x), *one_pass(model, x)]

    net = Net(body, calls=0, seen=[])
    ((name, why),) = explain(net)
    assert name == "Net" and reason in why
    assert (net.calls, net.seen) == (0, [])
    assert check_accelerated(net, images(), twice) == 0


class Branching(nn.Module):
    def forward(self, x):
        return x.view(len(x), 8, -1).view(x.shape) if x.shape[2] > 1 else x


def test_only_the_module_that_cannot_be_traced_runs_plain():
    net = Net(lambda net, x: net.norm(net.conv(net.inner(x))), inner=Branching())
    assert [name for name, _ in explain(net)] == ["inner"]
    assert check_accelerated(net, images()) == 3


def test_a_trace_leaves_other_threads_alone():
    other, x, patched = Net(lambda net, x: net.conv(x)), images(), (builtins.isinstance, nn.Module.__call__)
    jobs = []

    def body(net, traced):
        jobs.append(pool.submit(lambda: other(x) if isinstance(x, torch.Tensor) else None))
        jobs.append(pool.submit(explain, other))
        jobs[0].exception()
        assert wait(jobs, timeout=0.2).not_done, "two traces overlapped"
        return net.conv(traced)

    with ThreadPoolExecutor(1) as pool:
        assert explain(Net(body)) == []
    assert torch.equal(jobs[0].result(), other(x)) and jobs[1].result() == []
    assert (builtins.isinstance, nn.Module.__call__) == patched


def test_a_changed_attribute_is_traced_again():
    net = Net(
        lambda net, x: net.conv(x) * net.gain if net.options["deep"] else x, gain=2.0, options={"deep": True}
    )
    fast = accelerate(net)
    for change in (lambda: None, lambda: setattr(fast, "gain", 3.0), lambda: net.options.update(deep=False)):
        change()
        assert check_accelerated(net, images(), fast=fast)
    assert net.gain == 3


def test_hooks_added_later_are_called():
    net = Net(lambda net, x: net.norm(net.conv(x)))
    fast, x = accelerate(net), images()
    assert check_accelerated(net, x, fast=fast) == 3
    net.conv.register_forward_hook(lambda module, args, out: out.square())
    assert check_accelerated(net, x, fast=fast) == 2
    net.register_forward_pre_hook(lambda module, args: args[0] + 1)
    assert check_accelerated(net, x, fast=fast) == 0


def test_a_model_that_never_settles_is_not_traced_for_ever(monkeypatch):
    traces, trace = [], fuser.trace
    monkeypatch.setattr(fuser, "trace", lambda *args: traces.append(args) or trace(*args))
    fast = accelerate(Net(counting, calls=0))
    with forced():
        for _ in range(30):
            fast(images())
    assert len(traces) == 16 and fast.calls == 30


def test_a_program_that_cannot_be_built_is_abandoned(monkeypatch, caplog):
    monkeypatch.setattr(fuser, "Program", lambda traced: 1 / 0)
    net = Net(lambda net, x: x)
    with forced(), pytest.raises(FastPathError, match="the fused network"):
        accelerate(net)(images())
    monkeypatch.delenv("FASTCORE_AT_STRICT")
    monkeypatch.setattr("fastcore_at.kernels.fallback.abandoned", {})
    assert check_accelerated(net, images()) == 0
    assert "Not using the fused network" in caplog.text
