"""Every method is fit for a graph, and a step that is not is caught."""

import collections
import contextlib
import copy
import itertools
import random
from dataclasses import dataclass

import pytest
import torch

import fastcore_at as fat
from fastcore_at.engine.engine import Engine
from fastcore_at.engine.host_state import Trace
from fastcore_at.engine.options import EngineOptions, Extent
from fastcore_at.kernels import launch
from fastcore_at.kernels.fallback import FastPathError
from fastcore_at.kernels.rehearsal import Rehearsal
from fastcore_at.loaders.resident import ResidentFeed
from fastcore_at.loaders.training_feed import Augmentation
from fastcore_at.methods import METHODS, Clock, Las, Outcome, create_method
from fastcore_at.methods.random_starts import FgsmRs
from tests.support.builds import check_build
from tests.support.tape import NoSyncs, Tape, tensors_in
from tests.support.tiny import assert_same_state, batch, quick, sgd, stripes, tiny_resnet, with_dropout

COUNTER = itertools.count(1)
# Parts that no method has by default.
COMBINED = {
    "mixup+ema": ("fgsm-br", {"mix": "mixup", "averaging": "ema", "norm": "l2"}),
    "cutmix+min-max": ("law", {"mix": "cutmix", "min_max": True}),
    "elle-a": ("elle", {"adaptive": True}),
    "ramped": ("n-fgsm", {"ramp_until": 0.5}),
    "pgi-bp": ("pgi", {"prior": "bp"}),
    "las-centered-cw": ("las-at", {"estimator": "centered", "ahead_attack": "cw-1", "norm": "l2"}),
    "perturbed+ema": ("rs-cs", {"weight_perturbation": 0.01}),
}
each_method = pytest.mark.parametrize("name", [*METHODS, *COMBINED])
PRECISIONS = [(name, "fp32") for name in (*METHODS, *COMBINED)]
PRECISIONS += [
    (name, half)
    for name in ("law", "sdi", "free", "slat", "grad-align", "las-awp")
    for half in ("bf16", "fp16")
]


def resident(name, model, **options):
    device, optimizer = next(model.parameters()).device, sgd(model)
    if isinstance(name, str):
        registered, chosen = COMBINED.get(name, (name, {}))
        name = create_method(registered, **quick(registered) | chosen)
    extent = Extent(samples=20, batches_per_epoch=3, epochs=2)
    engine = Engine(model, optimizer, name, EngineOptions(**options), 3, extent)
    engine.begin(torch.zeros(2, 3, 8, 8, device=device), 8, pad=1)
    augmentation = Augmentation(1, True, 2, auto_augment=name.mix == "cutmix")
    return engine, optimizer, ResidentFeed(stripes(20), augmentation, device)


def two_epochs(engine, optimizer, feed):
    """Yields before each step, with the rates and the order changed."""
    for epoch in range(2):
        feed.begin(epoch)
        for size in (8, 8, 4):
            program = engine.method.program(Clock(engine.steps // engine.method.updates_per_batch(), 3, 2))
            for _ in range(engine.method.updates_per_batch()):
                optimizer.param_groups[0].update(lr=engine.steps / 1000, momentum=0.9 - engine.steps / 100)
                yield (size, program), engine.prepare(feed, size)


def trained(name, model, **options):
    torch.manual_seed(1)
    engine, optimizer, feed = resident(name, model, **options)
    for _, take_step in two_epochs(engine, optimizer, feed):
        take_step()
    assert engine.captured is options["capture"]
    return model.state_dict() | engine.state_dict()


@pytest.mark.parametrize("name, precision", PRECISIONS)
def test_replays_equal_eager_steps(name, precision, graphs):
    model = with_dropout() if (name, precision) == ("law", "fp32") else tiny_resnet()
    eager = trained(name, copy.deepcopy(model), precision=precision, capture=False, clip_norm=1.0)
    assert_same_state(trained(name, model, precision=precision, capture=True, clip_norm=1.0), eager)
    # A sorted attack cuts a graph in two, around its first step and up to two sizes. LAS has two attacks.
    sorts = name == "cat" or issubclass(METHODS[COMBINED.get(name, [name])[0]], Las)
    assert 2 <= graphs.recorded <= (18 if sorts else 4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, precision", [*((name, "bf16") for name in (*METHODS, *COMBINED)), ("law", "fp32"), ("law", "fp16")]
)
def test_cuda_replays_equal_eager_steps(name, precision):
    model = tiny_resnet().cuda()
    eager = trained(name, copy.deepcopy(model), precision=precision, capture=False)
    assert_same_state(trained(name, model, precision=precision, capture=True), eager, 1e-5)


@each_method
def test_the_trace_and_the_states_addresses_never_change(name):
    engine, optimizer, feed = resident(name, tiny_resnet())
    traces, addresses = collections.defaultdict(list), []
    for variant, take_step in two_epochs(engine, optimizer, feed):
        # The first call may fill caches, as it does before a capture.
        syncs = NoSyncs() if engine.steps else contextlib.nullcontext()
        # Which sizes a sorted attack takes is the one thing that the host may read, and that may change.
        with syncs, engine.network.loops.surveying(), Trace(engine.device) as trace:
            take_step()
        traces[variant if engine.steps > 1 else None].append(trace.calls)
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
    with Rehearsal():
        feed.draw(8, engine.key)
    with launch.recording() as launches:
        # Far enough for each of the method's programs.
        for engine.steps in (0, 4):
            take_step = engine.prepare(feed, 8)
            with OnlyMeta():
                take_step()
    return launches


@pytest.mark.parametrize(
    "name, precision", [*((name, "bf16") for name in (*METHODS, *COMBINED)), ("law", "fp16")]
)
def test_the_whole_step_stays_on_the_device_and_its_kernels_build(name, precision):
    # Autocast ignores the meta device, and the generator has layers that are not fused.
    launches = rehearse_step(name, "fp32" if name == "sdi" else precision)
    assert any("network" in each.kernel.fn.__module__ for each in launches)
    built = {check_build(each, 90).name for each in launches if "network" not in each.kernel.fn.__module__}
    assert built >= {"_gather_kernel", "_sgd_kernel"}


@pytest.mark.triton
@each_method
def test_a_whole_step_on_the_kernels_equals_one_on_the_references(name, device, monkeypatch):
    def one_step(model):
        torch.manual_seed(1)
        engine, _, feed = resident(name, model, precision="fp32", fuse=False, capture=False)
        with launch.recording() as launches, fat.kernels.proof.full_precision():
            engine.prepare(feed, 8)()
        return model.state_dict() | engine.state_dict(), launches

    model = tiny_resnet().to(device)
    ours, launches = one_step(copy.deepcopy(model))
    monkeypatch.setattr("fastcore_at.kernels.operator.runs_triton", lambda device: False)
    theirs, none = one_step(model)
    assert launches and not none
    # A few signs flip in fp32, so stored perturbations are left out.
    assert_same_state(
        *({k: v for k, v in state.items() if "method." not in k} for state in (ours, theirs)), 2e-3
    )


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


def test_a_model_that_keeps_values_on_the_host_runs_uncaptured(graphs, lenient, caplog):
    model = tiny_resnet()
    model.calls = 0
    model.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls + 1))
    step = fat.make_step(model, sgd(model))
    step(*batch())
    before = model.calls
    step(*batch())
    assert (model.calls - before, step.captured, graphs.recorded) == (3, False, 0)
    assert "assigns self.calls" in caplog.text


def test_a_model_that_fills_a_list_at_each_call_is_not_captured(graphs):
    model = tiny_resnet()
    model.seen = []
    model.register_forward_hook(lambda module, args, out: module.seen.append(out.detach()))
    with pytest.raises(FastPathError, match="changes a list"):
        fat.make_step(model, sgd(model))(*batch())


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
