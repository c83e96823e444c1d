"""Ctrl-C, lack of memory and other threads, at each stage of a step's start."""

import copy
import dataclasses
import itertools
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fastcore_at as fat
from fastcore_at.engine import capture, host_random
from fastcore_at.engine.fusion import explain
from fastcore_at.engine.update import Update
from tests.engine.fusion.test_tracing import Net
from tests.support.tape import TapeGraphs, tensors_in
from tests.support.tiny import assert_same_state, batch, quick, sgd, tiny_resnet, with_dropout

# One to warm up, two without syncs, two compared, and the one that is recorded.
RUNS = range(6)


def everything(step, optimizer):
    momenta = dict(enumerate(tensors_in(optimizer.state_dict())))
    rates = {"rates": step.network.rate(), "generator": torch.get_rng_state()}
    return copy.deepcopy(step.model.state_dict() | step.state_dict() | momenta | rates)


def fail_after_update(patch, error, when):
    """`when` is asked at each run of the step, by its number."""
    apply, runs = Update.apply, itertools.count()

    def failing(*args):
        apply(*args)
        if when(next(runs)):
            raise error

    patch.setattr(Update, "apply", failing)


def twins():
    """Two equal steps that have each captured one shape."""
    made, first = [], with_dropout()
    for model in (first, copy.deepcopy(first)):
        torch.manual_seed(1)
        made.append((fat.make_step(model, optimizer := sgd(model), precision="fp32"), optimizer))
        made[-1][0](*batch())
    return made


def assert_they_go_on_alike(first, second):
    states = []
    for step, optimizer in (first, second):
        torch.manual_seed(2)
        step(*batch(5)), step(*batch())
        states.append(everything(step, optimizer))
    assert_same_state(*states)


@pytest.mark.parametrize("run", RUNS)
def test_ctrl_c_in_a_proof_changes_nothing(run, graphs, monkeypatch):
    (ours, theirs), given = twins(), batch(5)
    before = everything(*ours)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_after_update(patch, KeyboardInterrupt, run.__eq__)
        ours[0](*given)
    assert_same_state(everything(*ours), before)
    assert_they_go_on_alike(ours, theirs)
    assert ours[0].captured


def test_ctrl_c_while_the_state_is_put_back_changes_nothing(graphs, monkeypatch):
    (ours, _), given, restore = twins(), batch(5), torch._foreach_copy_
    before = everything(*ours)

    def interrupted(*_):
        monkeypatch.setattr(torch, "_foreach_copy_", restore)
        raise KeyboardInterrupt

    fail_after_update(monkeypatch, None, lambda _: monkeypatch.setattr(torch, "_foreach_copy_", interrupted))
    with pytest.raises(KeyboardInterrupt):
        ours[0](*given)
    assert_same_state(everything(*ours), before)


@pytest.mark.parametrize("run", RUNS)
def test_a_step_that_fits_only_without_graphs_frees_them_and_runs(run, lenient, monkeypatch, caplog):
    monkeypatch.setattr(capture, "graphs_for", lambda device: TapeGraphs())
    ours, theirs = twins()
    pools = weakref.WeakSet([ours[0]._replays._graphs])
    torch.manual_seed(2)
    theirs[0](*batch(5))
    with monkeypatch.context() as patch:
        fail_after_update(patch, torch.OutOfMemoryError, lambda number: number >= run and len(pools))
        torch.manual_seed(2)
        ours[0](*batch(5))
    assert not ours[0].captured and caplog.text.count("too little memory") == 1
    assert_they_go_on_alike(ours, theirs)


def test_a_step_that_does_not_fit_says_so_and_a_smaller_one_is_captured(graphs, monkeypatch):
    (ours, theirs), given = twins(), batch(16)
    before = everything(*ours)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        fail_after_update(patch, torch.OutOfMemoryError, lambda _: True)
        ours[0](*given)
    assert_same_state(everything(*ours), before)
    assert_they_go_on_alike(ours, theirs)
    assert ours[0].captured


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_lack_of_memory_is_not_taken_for_a_fault_of_the_model(layout):
    def hungry(module, args):
        if args[0].is_contiguous(memory_format=layout):
            raise torch.OutOfMemoryError

    (model := tiny_resnet()).conv1.register_forward_pre_hook(hungry)
    step = fat.make_step(model, sgd(model))
    with pytest.raises(torch.OutOfMemoryError):
        step(*batch())
    assert step.steps == 0


@pytest.mark.parametrize(
    "method, place", [("awp", "_gradient_scale"), ("las-awp", "descend"), ("awp", "the optimiser")]
)
def test_a_step_that_stops_half_way_leaves_no_perturbation(method, place, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    model = tiny_resnet().double()
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(dict(model.named_parameters()))
    options = quick(method) | ({"strategy_every": 1} if method == "las-awp" else {})
    monkeypatch.setattr(*((optimizer, "step") if place == "the optimiser" else (Update, place)), stop)
    with pytest.raises(KeyboardInterrupt):
        fat.make_step(model, optimizer, method, **options)(*batch(8, torch.float64))
    assert_same_state(dict(model.named_parameters()), before, 1e-12)


def test_a_state_that_does_not_fit_changes_nothing():
    steps = [fat.make_step(m, sgd(m), "pgi", samples=n) for m, n in ((tiny_resnet(), 8), (tiny_resnet(), 9))]
    for step in steps:
        step(*batch(), torch.arange(8))
    before = copy.deepcopy(steps[0].state_dict())
    with pytest.raises(fat.InputError, match=r"see method\."):
        steps[0].load_state_dict(steps[1].state_dict())
    assert_same_state(steps[0].state_dict(), before)


def test_a_step_that_never_settles_is_captured_only_once_it_does(graphs, lenient, monkeypatch, caplog):
    monkeypatch.setattr("fastcore_at.engine.replays._MOST_MISSES_IN_A_ROW", 2)
    model = with_dropout()
    step = fat.make_step(model, sgd(model), "fgsm")
    for eps, recorded in [(1, 1), (2, 2), (3, 2), (4, 2), (4, 3), (4, 3)]:
        step.method = dataclasses.replace(step.method, eps=eps / 255)
        step(*batch())
        assert graphs.recorded == recorded
    assert "change at each call" in caplog.text


each_generator = pytest.mark.parametrize("source", [random, np.random])


def on_another_thread(draw, times, into):
    def call(*_):
        if len(into) < times:
            with ThreadPoolExecutor(1) as pool:
                into.append(pool.submit(draw).result())

    return call


@each_generator
def test_another_threads_draws_are_neither_undone_nor_blamed_on_the_model(source, graphs, monkeypatch):
    source.seed(0)
    expected, drawn = [source.random() for _ in range(5)], []
    source.seed(0)
    in_trace = on_another_thread(source.random, 2, drawn)
    assert explain(Net(lambda net, x: in_trace() or net.conv(x))) == []
    fail_after_update(monkeypatch, None, on_another_thread(source.random, 4, drawn))
    model = with_dropout()
    (step := fat.make_step(model, sgd(model)))(*batch())
    assert step.captured and [*drawn, source.random()] == expected


@each_generator
def test_a_thread_that_never_stops_drawing_gets_no_number_twice(source, monkeypatch):
    drawn = []
    busy = on_another_thread(source.random, 100, drawn)
    monkeypatch.setattr(host_random.time, "sleep", busy)
    explain(Net(lambda net, x: busy() or net.conv(x)))
    assert drawn and source.random() not in drawn


def test_an_actions_own_draws_are_undone():
    def draws():
        return random.random(), np.random.normal(), float(torch.rand(()))

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    seed()
    expected = draws()
    seed()
    assert host_random.watch_draws(draws, of_torch=True)[1] and draws() == expected
