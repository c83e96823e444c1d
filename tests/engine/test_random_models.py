"""Random small networks, fused and captured, against the same module in plain PyTorch. All in float64."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastcore_at as fat
from fastcore_at.engine.fusion import forced
from tests.engine.fusion.support import Calls, assert_same, check_accelerated, images, unsettled
from tests.engine.test_step import plain_step
from tests.support.tiny import assert_same_state, sgd

CLASSES = 5
# Channels. The kernels take multiples of 8.
WIDTHS = (8, 8, 8, 16, 16, 6)


class Drawn(nn.Module):
    """A random graph: each operation reads earlier values, and all that nothing reads reach the head."""

    def __init__(self, chance):
        super().__init__()
        self.layers, self.plan = nn.ModuleList(), []
        self.size = chance.randint(4, 11), chance.randint(4, 11)
        values = [torch.zeros(2, 3, *self.size)]
        moves = [_convolve] * 4 + [_normalize] * 4 + [_activate] * 4 + [_add] * 4 + [_reuse, _other]
        with torch.no_grad():
            for move in [_convolve, *chance.choices(moves, k=chance.randint(4, 16))]:
                last = len(values) - 1
                source = last if chance.random() < 0.75 else chance.randint(min(1, last), last)
                operation, *others = move(chance, self, values, values[source])
                if isinstance(operation, nn.Module):
                    operation = self._place_of(operation)
                self.plan.append((operation, source, *others))
                values.append(self._perform(self.plan[-1], values))
        self.ends = [n for n in range(1, len(values)) if all(n not in entry[1:] for entry in self.plan)]
        self.heads = nn.ModuleList(nn.Linear(values[end].shape[1], CLASSES) for end in self.ends)
        self.pools = [chance.choice(POOLS) for _ in self.ends]
        _disturb(chance, unsettled(self))

    def _place_of(self, layer):
        if layer not in self.layers:
            self.layers.append(layer)
        return list(self.layers).index(layer)

    def _perform(self, entry, values):
        operation, *sources = entry
        return (operation if callable(operation) else self.layers[operation])(*(values[n] for n in sources))

    def forward(self, x):
        values = [x]
        for entry in self.plan:
            values.append(self._perform(entry, values))
        first, *others = (h(p(values[e])) for h, p, e in zip(self.heads, self.pools, self.ends, strict=True))
        return sum(others, first)


POOLS = (
    lambda x: x.mean((2, 3)),
    lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1),
    lambda x: F.adaptive_avg_pool2d(x, (1, 1)).view(x.size(0), -1),
)


def _convolve(chance, net, values, x):
    depth, kernel, dilation = x.shape[1], chance.choice((1, 3, 3, 3, 5)), chance.choice((1, 1, 1, 2))
    width = depth if depth != 3 and chance.random() < 0.6 else chance.choice(WIDTHS)
    groups = chance.choice((1, 1, 1, 2, depth)) if width == depth else 1
    stride = chance.choice((1, 1, 1, 2, (2, 1)))
    padding = dilation * (kernel // 2) + (chance.random() < 0.1)
    return (nn.Conv2d(depth, width, kernel, stride, padding, dilation, groups, chance.random() < 0.3),)


def _normalize(chance, net, values, x):
    momentum, eps = chance.choice((0.1, 0.1, 0.5)), chance.choice((1e-5, 1e-3))
    return (nn.BatchNorm2d(x.shape[1], eps, momentum, affine=chance.random() < 0.9),)


def _activate(chance, net, values, x):
    in_place = (nn.ReLU(True), nn.SiLU(True), torch.relu_) if _may_change(net, values, x) else ()
    return (chance.choice((nn.ReLU(), nn.SiLU(), F.relu, F.silu, *in_place, *in_place)),)


def _add(chance, net, values, x):
    other = chance.choice([n for n, value in enumerate(values) if n and value.shape == x.shape])
    in_place = (_add_to, lambda a, b: a.add_(b)) if _may_change(net, values, x) else ()
    return chance.choice((torch.add, lambda a, b: a + b, *in_place)), other


def _add_to(a, b):
    a += b
    return a


def _may_change(net, values, x):
    """Whether autograd lets it change in place: it is new, and was made by a layer that does not save it."""
    made_by = net.plan[-1][0]
    return x is values[-1] and not callable(made_by) and hasattr(net.layers[made_by], "weight")


def _reuse(chance, net, values, x):
    depths = [getattr(layer, "in_channels", getattr(layer, "num_features", 0)) for layer in net.layers]
    fitting = [layer for layer, depth in zip(net.layers, depths, strict=True) if depth == x.shape[1]]
    return (chance.choice(fitting or [torch.tanh]),)


def _other(chance, net, values, x):
    unfused = nn.AvgPool2d(3, 1, 1), nn.GroupNorm(2, x.shape[1]), nn.Identity(), torch.tanh, lambda x: x * 1.5
    return (chance.choice(unfused),)


def _disturb(chance, net):
    for layer in (*net.layers, *net.heads):
        if chance.random() < 0.1:
            layer.eval()
        if chance.random() < 0.06:
            layer.register_forward_hook(lambda module, args, out: out * 0.5)
        if chance.random() < 0.03 and not getattr(layer, "inplace", False):
            layer.register_forward_pre_hook(lambda module, args: args[0] + 0.25)
    for parameter in list(net.parameters())[:-1]:
        parameter.requires_grad_(chance.random() > 0.15)
    if chance.random() < 0.5:
        net.to(memory_format=torch.channels_last)


def drawn(seed):
    torch.manual_seed(seed)
    model = Drawn(chance := random.Random(seed))
    return model, lambda: images(chance.randint(3, 5), 3, *model.size)


def in_rounds(quick, thorough):
    """Ten seeds to a test."""
    slow = [pytest.param(n, marks=pytest.mark.exhaustive) for n in range(quick, thorough)]
    return pytest.mark.parametrize("tens", [*range(quick), *slow])


@in_rounds(6, 100)
def test_accelerate_gives_the_same_outputs_gradients_and_statistics(tens):
    fused = 0
    for seed in range(10 * tens, 10 * tens + 10):
        print("seed", seed)
        model, draw = drawn(seed)
        fast = fat.accelerate(model)
        fused += check_accelerated(model, draw(), fast=fast, tolerance=1e-7)
        fused += check_accelerated(model.eval(), draw(), fast=fast)
        fused += check_accelerated(model.requires_grad_(False), draw(), fast=fast)
    assert fused > 30


@in_rounds(1, 20)
def test_make_step_trains_as_plain_pytorch_does(tens, graphs):
    for seed in range(10 * tens, 10 * tens + 10):
        print("seed", seed)
        ours, draw = drawn(seed)
        theirs, x = copy.deepcopy(ours), draw()
        step, optimizer = fat.make_step(ours, sgd(ours), "fgsm"), sgd(theirs)
        for _ in range(2):
            x, y = torch.rand_like(x), torch.randint(CLASSES, x.shape[:1])
            with forced():
                step(x, y)
            plain_step(theirs, optimizer, x, y)
        assert step.captured
        assert_same_state(ours.state_dict(), theirs.state_dict(), 1e-7)


@in_rounds(1, 20)
@pytest.mark.parametrize("method, options", [("law", {}), ("trades", {"steps": 2})])
def test_joined_and_folded_passes_give_the_plain_gradients(method, options, tens):
    with Calls() as calls:
        for seed in range(10 * tens, 10 * tens + 10):
            print("seed", seed)
            (model, draw), results = drawn(seed), []
            x = draw()
            y = torch.randint(CLASSES, x.shape[:1])
            for fuse, net in ((True, copy.deepcopy(model)), (False, model)):
                with forced():
                    loss = fat.make_loss(net, method, seed=0, fuse=fuse, averaging="none", **options)(x, y)
                loss.backward()
                results.append([loss, *(p.grad for p in net.parameters()), *net.buffers()])
            assert_same(*results, 1e-7)
    assert calls.fused() > 30
