"""Graphs outlive calls, and nothing goes stale."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fastcore_at import accelerate, compat
from fastcore_at.compat import cache, runner, torchattacks, views
from fastcore_at.kernels.proof import full_precision
from tests.compat.support import assert_same, problem
from tests.evaluation.support import Wrapped


def layer(model, kind):
    return next(module for module in model.modules() if isinstance(module, kind))


def plain_fgsm(model, x, y, eps):
    """On a copy, in the modes that the model is in."""
    own, x = copy.deepcopy(model), x.clone().requires_grad_()
    with full_precision():
        (gradient,) = torch.autograd.grad(F.cross_entropy(own(x), y), x)
    return (x.detach() + eps * gradient.sign()).clamp(0, 1), own


def agreement(first, second):
    return float(((first - second).abs() < 1e-6).float().mean())


@pytest.fixture
def captures(monkeypatch):
    """The replays made so far."""
    made, real = [], runner.capture_attack
    monkeypatch.setattr(runner, "capture_attack", lambda *given: made.append(real(*given)) or made[-1])
    return made


def changes(model):
    """Each one alters the gradient's signs, but for freezing."""
    conv, norm = layer(model, nn.Conv2d), layer(model, nn.BatchNorm2d)
    with torch.no_grad():
        conv.weight.neg_()
    yield "in place"
    conv.weight.data.copy_(conv.weight.flip(0))
    yield "through .data"
    conv.weight.data = conv.weight.data.flip(1)
    yield "a new .data"
    norm.running_mean.data.add_(0.3)
    yield "statistics"
    model.load_state_dict(problem(device=conv.weight.device, dtype=torch.float32)[0].state_dict())
    yield "load_state_dict"
    conv.requires_grad_(False)
    yield "frozen"
    norm.eps = 1.0
    yield "an attribute"
    model.train()
    yield "train"
    norm.eval()
    yield "one layer in eval"
    model.eval()
    yield "eval"


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_each_result_is_the_plain_one_whatever_changes(captured, precision, captures, caplog):
    compat.set_precision(precision)
    (model, x, y), other = (problem(device=captured, dtype=torch.float32) for _ in range(2))
    outputs = []

    def check(model, x, y, eps=0.03, note=""):
        before = [
            (t.data_ptr(), t.stride(), t.requires_grad)
            for t in (x, *model.state_dict(keep_vars=True).values())
        ]
        torch.manual_seed(len(outputs))
        start = torch.empty_like(x).uniform_(-eps, eps).add(x).clamp(0, 1)
        expected, twin = plain_fgsm(model, start, y, 2 * eps)
        torch.manual_seed(len(outputs))
        with full_precision():
            found = compat.attack_pgd(model, x, y, eps, 2 * eps, 1, 1, "l_inf", normalize=None)
        least = 0.998 if precision == "fp32" else 0.9
        assert agreement(x + found, expected.clamp(x - eps, x + eps)) > least, note
        twin(x + found)
        for buffer, wanted in zip(model.buffers(), twin.buffers(), strict=True):
            assert_same(buffer, wanted, 1e-4 if precision == "fp32" else 2e-2)
        assert before == [
            (t.data_ptr(), t.stride(), t.requires_grad)
            for t in (x, *model.state_dict(keep_vars=True).values())
        ]
        outputs.append((found, found.clone()))

    check(model, x, y)
    check(model, x.flip(0), y, 0.01, "eps and images")
    assert len(captures) == 1
    check(model, x[:5], y[:5], note="batch size")
    for _ in range(2):
        check(*other, note="another model")
        check(model, x, y, note="the first again")
    assert len(captures) == 3
    for note in changes(model):
        check(model, x, y, note=note)
    assert len(captures) == 7
    assert all(torch.equal(*pair) for pair in outputs)
    assert not caplog.records


def test_new_attack_objects_share_a_graph_and_never_overwrite_an_output(captured, captures):
    model, x, y = problem(device=captured, dtype=torch.float32)
    wrappers = model, accelerate(model), nn.DataParallel(model, [0] if captured == "cuda" else None)
    wrappers, sizes = (*wrappers, torch.compile(model)), (0.01, 0.02, 0.03, 0.04)
    found = [torchattacks.FGSM(own.train(), eps)(x, y) for own, eps in zip(wrappers, sizes, strict=True)]
    assert len(captures) == 1
    for images, eps in zip(found, sizes, strict=True):
        assert agreement(images, plain_fgsm(model.eval(), x, y, eps)[0]) > 0.97


@pytest.mark.parametrize("name", ["PGD", "PGDL2", "TPGD"])
def test_16_bits_are_as_strong_as_32(captured, name, monkeypatch, caplog):
    model, x, y = problem(device=captured, dtype=torch.float32)
    verdicts, real = [], views.CheckedView.take_verdict
    monkeypatch.setattr(views.CheckedView, "take_verdict", lambda view: verdicts.append(1) or real(view))
    gains = []
    for precision in ("auto", "fp32"):
        compat.set_precision(precision)
        torch.manual_seed(0)
        found, clean = getattr(torchattacks, name)(model, steps=3)(x, y), model(x)
        aim = clean.softmax(1) if name == "TPGD" else y
        gains.append(F.cross_entropy(model(found), aim) - F.cross_entropy(clean, aim))
    assert verdicts and not caplog.records
    assert gains[0] > (0.8 if name == "TPGD" else 0.98) * gains[1] > 0


@pytest.mark.parametrize("factor", [1e6, 1e-7], ids=["overflow", "underflow"])
def test_a_batch_that_fp16_cannot_hold_is_redone_in_fp32(captured, factor, caplog):
    model, x, y = problem(device=captured, dtype=torch.float32)
    with full_precision():
        torchattacks.FGSM(model)(x, y)
    assert not caplog.records
    # The same function, with activations outside fp16's range.
    with torch.no_grad():
        for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.bias.mul_(factor)
            (norm.weight if norm is layer(model, nn.BatchNorm2d) else norm.running_mean).mul_(factor)
        layer(model, nn.Linear).weight.div_(factor)
    with full_precision():
        found = torchattacks.FGSM(model)(x, y)
    assert agreement(found, plain_fgsm(model, x, y, 8 / 255)[0]) > 0.998
    assert "redone in fp32" in caplog.text


def test_apgd_keeps_its_graphs_and_sees_each_change(captured, monkeypatch):
    model, x, y = problem(device=captured, dtype=torch.float32)
    built, real = [], compat.suite.Evaluator
    monkeypatch.setattr(compat.suite, "Evaluator", lambda *given: built.append(1) or real(*given))
    for _, _ in zip(range(3), changes(model), strict=False):
        x, y = x.flip(0), model(x.flip(0)).argmax(1)
        found = torchattacks.APGD(model, eps=0.3, steps=2)(x, y)
        moved = (found != x).flatten(1).any(1)
        assert moved.any() and (found - x).abs().max() <= 0.3 + 1e-6
        with full_precision():
            assert torch.equal(model(found).argmax(1) != y, moved)
    assert len(built) == 2


def test_the_cache_is_bounded_and_gives_up_on_shapes_that_never_settle(graphs, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 2)
    model, x, y = problem()
    for size in range(1, 9):
        found = torchattacks.FGSM(model)(x[:size], y[:size])
        assert_same(found, plain_fgsm(model, x[:size], y[:size], 8 / 255)[0])
        assert len(cache._shelves[model].entries) <= 2
    assert graphs.recorded == 3
    for _ in range(6):
        torchattacks.FGSM(model)(x, y)
    assert graphs.recorded == 4


def test_the_cache_keeps_no_model_alive_and_leaves_no_mark_on_it(captured):
    model, x, y = problem(device=captured, dtype=torch.float32)
    fields = set(vars(model))
    torchattacks.FGSM(model)(x, y)
    torchattacks.APGD(model, steps=1)(x, y)
    assert len(cache._shelves[model].entries) == 2 and set(vars(model)) == fields
    weight = weakref.ref(layer(model, nn.Conv2d).weight)
    del model
    # The first pass may free the root, and with it the entries.
    gc.collect(), gc.collect()
    assert weight() is None and not cache._shelves


def test_hooks_run_at_every_step(graphs):
    model, x, y = problem()
    attack, calls = torchattacks.PGD(model, steps=3), []
    attack(x, y)
    layer(model, nn.Conv2d).register_forward_hook(lambda *_: calls.append(1))
    attack(x, y)
    assert (len(calls), graphs.recorded) == (3, 1)


def test_layers_outside_the_model_are_never_frozen_in_a_graph(graphs):
    inner, x, y = problem()
    model = Wrapped(nn.Identity(), lambda _, x: inner(x)).eval()
    for _ in changes(inner):
        assert_same(torchattacks.FGSM(model)(x, y), plain_fgsm(inner, x, y, 8 / 255)[0])


def test_a_model_that_cannot_be_captured_runs_plainly_and_says_so(graphs, lenient, caplog):
    model, x, y = problem()
    reading = Wrapped(model, lambda model, x: model(x) * (1 + float(x.detach().mean()))).eval()
    for images in (x, x / 2):
        assert_same(torchattacks.FGSM(reading)(images, y), plain_fgsm(reading, images, y, 8 / 255)[0])
    assert caplog.text.count("Not using a CUDA graph") == 1


def test_a_capture_spares_a_waiting_backward_pass_and_the_hooks_of_ddp(captured):
    model, x, y = problem(device=captured, dtype=torch.float32)
    weight, reduced = layer(model, nn.Conv2d).weight, []
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    accumulator.register_hook(lambda *_: reduced.append(1))
    waiting = model.train()(x).sum()
    compat.attack_pgd(model, x, y, 0.03, 0.01, 1, 1, "l_inf", normalize=None)
    torchattacks.APGD(model, steps=1)(x, y)
    if captured == "cuda":
        # The stand-in's replay counts as a change in place. A real one does not.
        waiting.backward()
        reduced.clear()
    model(x).sum().backward()
    assert reduced


def test_a_capture_that_runs_out_of_memory_frees_the_graphs_and_runs_plainly(
    graphs, lenient, caplog, monkeypatch
):
    model, x, y = problem()
    torchattacks.FGSM(model)(x[:2], y[:2])
    older = weakref.ref(next(iter(cache._shelves[model].entries.values()))[0])
    tried = []

    def cramped(*_):
        tried.append(1)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(runner, "capture_attack", cramped)
    for _ in range(6):
        assert_same(torchattacks.FGSM(model)(x, y), plain_fgsm(model, x, y, 8 / 255)[0])
    assert len(tried) == 1 and older() is None and "out of memory" in caplog.text
