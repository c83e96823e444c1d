"""Every method is fit for a graph, and a step that is not is caught."""

import copy
import itertools
import random
from dataclasses import dataclass

import pytest
import torch

import fastcore_at as fat
from fastcore_at.engine.engine import Engine, EngineOptions
from fastcore_at.engine.host_state import Trace
from fastcore_at.kernels import launch
from fastcore_at.kernels.fallback import FastPathError
from fastcore_at.kernels.rehearsal import Rehearsal
from fastcore_at.loaders.resident import Augmentation, ResidentFeed
from fastcore_at.methods import METHODS, Outcome, create_method
from fastcore_at.methods.pgd import FgsmRs
from tests.support.builds import check_build
from tests.support.tape import NoSyncs, Tape, tensors_in
from tests.support.tiny import assert_same_state, batch, sgd, stripes, tiny_resnet, with_dropout

COUNTER = itertools.count(1)
each_method = pytest.mark.parametrize("name", METHODS)


def resident(name, model, **options):
    device, optimizer = next(model.parameters()).device, sgd(model)
    method = create_method(name) if isinstance(name, str) else name
    engine = Engine(model, optimizer, method, EngineOptions(**options), seed=3)
    engine.begin((3, 8, 8), 20)
    return engine, optimizer, ResidentFeed(stripes(20), Augmentation(1, True, 2), device)


def two_epochs(engine, optimizer, feed):
    """Yields before each step, with the rates and the order changed."""
    for epoch in range(2):
        feed.shuffle(0, epoch)
        for size in (8, 8, 4):
            optimizer.param_groups[0].update(lr=0.05 / (1 + engine.steps), momentum=0.9 - engine.steps / 100)
            yield size, engine.prepare(feed, size)


def trained(name, model, **options):
    torch.manual_seed(1)
    engine, optimizer, feed = resident(name, model, **options)
    for _, take_step in two_epochs(engine, optimizer, feed):
        take_step()
    assert engine.captured is options["capture"]
    return model.state_dict() | engine.state_dict()


@each_method
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_replays_equal_eager_steps(name, precision, graphs):
    model = with_dropout() if precision == "fp32" else tiny_resnet()
    eager = trained(name, copy.deepcopy(model), precision=precision, capture=False, clip_norm=1.0)
    assert_same_state(trained(name, model, precision=precision, capture=True, clip_norm=1.0), eager)
    assert graphs.recorded == 2


@pytest.mark.gpu
@each_method
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_replays_equal_eager_steps(name, precision):
    model = tiny_resnet().cuda()
    eager = trained(name, copy.deepcopy(model), precision=precision, capture=False)
    assert_same_state(trained(name, model, precision=precision, capture=True), eager, 1e-5)


@each_method
def test_the_trace_and_the_states_addresses_never_change(name):
    engine, optimizer, feed = resident(name, tiny_resnet())
    traces, addresses = {8: [], 4: []}, []
    for size, take_step in two_epochs(engine, optimizer, feed):
        with NoSyncs(), Trace(engine.device) as trace:
            take_step()
        traces[size].append(trace.calls)
        state = engine.model.state_dict(), engine.state_dict(), optimizer.state_dict()
        addresses.append([tensor.data_ptr() for tensor in tensors_in(state)])
    assert all(trace == same_size[-1] for same_size in traces.values() for trace in same_size)
    assert all(each == addresses[0] for each in addresses)


class OnlyMeta(Rehearsal):
    def stock(self, func, args, kwargs):
        result = func(*args, **kwargs)
        strays = [t for t in tensors_in((args, kwargs, result)) if not t.is_meta and t.numel()]
        assert not strays, f"{func} touches a tensor on the host"
        return result


def rehearse_step(method, precision="fp32"):
    engine, _, feed = resident(method, tiny_resnet().to("meta"), precision=precision)
    take_step = engine.prepare(feed, 8)
    with launch.recording() as launches, OnlyMeta():
        take_step()
    return launches


@each_method
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_whole_step_stays_on_the_device_and_its_kernels_build(name, precision):
    launches = [each for each in rehearse_step(name, precision) if "network" not in each.kernel.__module__]
    built = {check_build(each, 90).name for each in launches}
    assert built >= {"_gather_kernel", "_start_kernel", "_linf_kernel", "_sgd_kernel"}


@pytest.mark.triton
@each_method
def test_a_whole_step_on_the_kernels_equals_one_on_the_references(name, device, monkeypatch):
    def one_step(model):
        engine, _, feed = resident(name, model, precision="fp32", fuse=False, capture=False)
        with launch.recording() as launches, fat.kernels.proof.full_precision():
            engine.prepare(feed, 8)()
        return model.state_dict() | engine.state_dict(), launches

    model = tiny_resnet().to(device)
    ours, launches = one_step(copy.deepcopy(model))
    monkeypatch.setattr("fastcore_at.kernels.operator.runs_triton", lambda device: False)
    theirs, none = one_step(model)
    assert launches and not none
    assert_same_state(ours, theirs, 1e-3)


@dataclass(frozen=True, kw_only=True)
class Broken(FgsmRs):
    fault: str = ""

    def loss(self, network, batch):
        outcome = super().loss(network, batch)
        faults = {
            "reads back": lambda: 1 + outcome.loss.item(),
            "host random": lambda: 1 + random.random(),
            "host counter": lambda: next(COUNTER),
            "host tensor": lambda: torch.ones(()),
        }
        return Outcome(outcome.loss * faults[self.fault](), outcome.logits)


def broken_step(fault, device="cpu"):
    model = tiny_resnet().to(device)
    step = fat.make_step(model, sgd(model), Broken, fault=fault)
    step(*batch())
    return step


def test_a_sync_is_an_error_that_names_its_line(graphs):
    with pytest.raises(FastPathError, match=r"test_capture.py, line \d+ .*outcome.loss.item"):
        broken_step("reads back")


@pytest.mark.parametrize(
    "fault, cause", [("host random", "host's random"), ("host counter", "changes from call")]
)
def test_a_value_that_a_capture_would_freeze_is_caught(fault, cause, graphs):
    with pytest.raises(FastPathError, match=cause):
        broken_step(fault)


def test_a_replay_that_goes_wrong_is_caught(graphs, monkeypatch):
    replay = Tape.replay

    def without_the_optimiser(tape):
        tape.calls = [call for call in tape.calls if "sgd_average" not in str(call[0])]
        replay(tape)

    monkeypatch.setattr(Tape, "replay", without_the_optimiser)
    with pytest.raises(FastPathError, match="a replay differs"):
        trained("law", tiny_resnet(), capture=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_that_cannot_be_captured_runs_uncaptured_exactly_once(device, request, lenient, caplog):
    if device == "cpu":
        request.getfixturevalue("graphs")
    step = broken_step("reads back", device)
    assert not step.captured
    assert "Not using a CUDA graph" in caplog.text
    assert (step.steps, int(step.key[1]), int(step.metrics.samples)) == (1, 1, 8)
    assert int(step.model.bn1.num_batches_tracked) == 2


@pytest.mark.parametrize("fault, cause", [("reads back", "meta"), ("host tensor", "on the host")])
def test_the_device_check_catches_a_broken_step(fault, cause):
    with pytest.raises((RuntimeError, AssertionError), match=cause):
        rehearse_step(Broken(fault=fault))
