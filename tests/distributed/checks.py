"""What two gloo ranks run together. Each writes every check's outcome to a file of its own."""

import contextlib
import copy
import functools
import io
import itertools
import json
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import fastcore_at as fat
from examples.my_method import Remembered
from fastcore_at import cli
from fastcore_at.engine import capture, reduction
from fastcore_at.engine.engine import Engine
from fastcore_at.engine.fusion import forced
from fastcore_at.engine.fusion.backward import Backward
from fastcore_at.engine.launcher import joined
from fastcore_at.engine.ranks import Ranks
from fastcore_at.kernels.fallback import FastPathError
from fastcore_at.methods import METHODS
from fastcore_at.methods.random_starts import FgsmRs
from fastcore_at.models.checkpoint import read_tensors
from fastcore_at.training.loop import Stopped
from tests.support.runs import assert_same_run
from tests.support.tape import Tape, TapeGraphs, tensors_in
from tests.support.tiny import assert_same_state, batch, gentle, quick, sgd, stripes, tiny_resnet

RANK = int(os.environ.get("RANK", 0))
OWN = slice(5) if RANK == 0 else slice(5, 8)
"""Unequal shares of a batch of eight."""
CHECKS = {}


def check(*cases):
    def register(function):
        for case in cases or [None]:
            bound = functools.partial(function, case) if case else function
            CHECKS[" ".join(filter(None, (function.__name__, case)))] = bound

    return register


def each(value):
    return Ranks(distributed.group.WORLD).each(value)


def common_state(engine):
    state = engine.model.state_dict() | engine.state_dict()
    return {name: tensor.clone() for name, tensor in state.items() if name not in engine.own_state()}


def shared_step(model, method, make_optimizer=sgd, **options):
    return fat.make_step(DistributedDataParallel(model), make_optimizer(model), method, **options)


def with_graphs(patch):
    patch.setattr(capture, "graphs_for", lambda device: TapeGraphs())
    patch.setattr(Ranks, "can_be_captured", True)


# With no noise and no batch statistics, two ranks must do just what one process does.
WITHOUT_NOISE = {
    "gate": ("fgsm", {"averaging": "auto-ema", "gate_threshold": 0.9, "clip_norm": 0.1}),
    "two passes": ("fgsm", {"regularizer": "logit-mse", "reference": "start"}),
    "awp": ("awp", {"init": "zero", "steps": 2}),
    "uap": ("cuap", {}),
    "free": ("free", {"replays": 2}),
    "own method": (Remembered, {}),
}


@check(*WITHOUT_NOISE)
def unequal_shares_equal_one_process(case, patch):
    """On the fused network, captured, in many buckets."""
    with_graphs(patch)
    patch.setattr(reduction, "_BUCKET_BYTES", 1024)
    patch.setattr(reduction, "_LAST_BUCKET_BYTES", 64)
    method, options = WITHOUT_NOISE[case]
    model, options = tiny_resnet().double().eval(), {**options, "seed": 1, "samples": 8, "epochs": 2}
    alone = copy.deepcopy(model)
    step = shared_step(model, method, **options)
    single = fat.make_step(alone, sgd(alone), method, capture=False, **options)
    for _ in range(3):
        (x, y), index = batch(8, torch.float64), torch.randperm(8)
        with forced():
            metrics = step(x[OWN], y[OWN], index[OWN])
        assert_same_state(metrics, single(x, y, index), 1e-9)
    assert step.captured
    assert_same_state(common_state(step), common_state(single), 1e-9)


@check()
def buckets_leave_while_the_backward_pass_goes_on(patch):
    with_graphs(patch)
    patch.setattr(reduction, "_LAST_BUCKET_BYTES", 64)
    events, start, convolve = [], Ranks.start_adding_up, Backward._convolve
    patch.setattr(Ranks, "start_adding_up", lambda *args: events.append("send") or start(*args))
    patch.setattr(Backward, "_convolve", lambda *args: events.append("layer") or convolve(*args))
    patch.setattr(reduction, "_BUCKET_BYTES", 1024)
    with forced():
        shared_step(tiny_resnet(), "standard", precision="fp32")(*batch())
    # Those of the run that was recorded.
    last = events[-len(events) // 8 :]
    assert "layer" in last[last.index("send") :] and last[-1] == "send"


@check(*METHODS)
def all_state_agrees(method, patch):
    torch.manual_seed(RANK)
    options = {"precision": "fp32", "samples": 8, "epochs": 3, **quick(method), **gentle(method)}
    step = shared_step(tiny_resnet(), method, **options)
    for turn in range(2):
        step(*batch(len(range(8)[OWN])), torch.arange(8).roll(3 * turn)[OWN])
        assert_same_state(*each(common_state(step)))
    assert step.model.bn1.running_mean.any()


@check()
def noise_differs(patch):
    starts = []

    class Watched(FgsmRs):
        def start(self, network, batch):
            starts.append(super().start(network, batch))
            return starts[-1]

    shared_step(tiny_resnet(), Watched, seed=0)(*batch())
    first, second = each(starts[0])
    assert (first != second).float().mean() > 0.8


@check()
def an_overflow_on_one_rank_skips_the_step_on_both(patch):
    class Huge(FgsmRs):
        def cross_entropy(self, logits, batch):
            return super().cross_entropy(logits, batch) * (1e9 if RANK else 1e-3)

    model = tiny_resnet()
    step, before = shared_step(model, Huge, precision="fp16"), model.conv1.weight.clone()
    step(*batch())
    assert step.state_dict()["loss_scale"] == 2**15 and torch.equal(model.conv1.weight, before)


@check()
def a_capture_that_fails_on_one_rank_is_given_up_on_both(patch):
    class Reads(FgsmRs):
        def start(self, network, batch):
            return batch.x + (0 * batch.x.sum().item() if RANK else 0)

    with_graphs(patch)
    patch.delenv("FASTCORE_AT_STRICT")
    step = shared_step(tiny_resnet(), Reads)
    for _ in range(2):
        step(*batch())
    assert not step.captured
    assert_same_state(*each(common_state(step)))


def spoil_replayed_sums(patch, spoil):
    replay = Tape.replay

    def spoiled(tape):
        calls = tape.calls
        for call in calls:
            tape.calls = [call]
            replay(tape)
            if "allreduce" in str(call[0]):
                spoil(tensors_in(call[1])[0])
        tape.calls = calls

    patch.setattr(Tape, "replay", spoiled)


@check()
def a_replay_may_add_in_another_order_but_must_add(patch):
    with_graphs(patch)
    with patch.context() as inner:
        # Far more roundings than any order gives, since this network has few weights for one to tip.
        spoil_replayed_sums(inner, lambda sums: sums.mul_(1 + 2**-12))
        (step := shared_step(tiny_resnet(), "fgsm", precision="bf16"))(*batch())
    assert step.captured
    spoil_replayed_sums(patch, lambda sums: sums.div_(2) if RANK else None)
    with pytest.raises(FastPathError, match="a replay differs"):
        shared_step(tiny_resnet(), "fgsm")(*batch())


@check("at first", "when recorded", "always")
def lack_of_memory_on_one_rank_is_met_on_both(when, patch):
    runs = itertools.count()

    class Hungry(FgsmRs):
        def start(self, network, batch):
            if RANK and (when == "always" or next(runs) == (0 if when == "at first" else 5)):
                raise torch.OutOfMemoryError
            return super().start(network, batch)

    with_graphs(patch)
    patch.delenv("FASTCORE_AT_STRICT")
    step = shared_step(tiny_resnet(), Hungry)
    with pytest.raises(torch.OutOfMemoryError) if when == "always" else contextlib.nullcontext():
        step(*batch())
    assert not step.captured and step.steps == (when != "always")
    assert_same_state(*each(common_state(step)))


@check()
def a_change_on_one_rank_is_followed_by_both(patch):
    with_graphs(patch)
    model = tiny_resnet()
    step = shared_step(model, "fgsm", lambda model: torch.optim.AdamW(model.parameters()))
    for turn, size in enumerate((4, 4, 4 - RANK, 4)):
        if turn == 1 and RANK:
            model.bn1.momentum = 0.5
        step(*batch(size))
    assert step.captured
    assert_same_state(*each(common_state(step)))


@check("captured", "uncaptured")
def a_layer_that_one_rank_skips_is_stepped_on_both(how, patch):
    with_graphs(patch)

    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.sometimes = nn.Linear(192, 4), nn.Linear(4, 4)

        def forward(self, x):
            logits = self.head(x.flatten(1))
            return self.sometimes(logits) if RANK else logits

    step = shared_step(Skipping(), "fgsm", capture=how == "captured")
    before = step.model.sometimes.weight.clone()
    step(*batch())
    assert not torch.equal(step.model.sometimes.weight, before)
    assert_same_state(*each(common_state(step)))


@check()
def a_loss_is_reduced_by_the_users_wrapper(patch):
    with_graphs(patch)
    model = tiny_resnet().double().eval()
    alone, wrapper = copy.deepcopy(model), DistributedDataParallel(model)
    ours, theirs = (fat.make_loss(network, "pgd", init="zero", steps=2) for network in (wrapper, alone))
    for quiet in (wrapper.no_sync, contextlib.nullcontext):
        x, y = batch(8, torch.float64)
        with quiet(), forced():
            ours(x[RANK::2], y[RANK::2]).backward()
        theirs(x, y).backward()
    assert ours.captured
    assert_same_state(*({n: p.grad for n, p in m.named_parameters()} for m in (model, alone)), 1e-9)
    with pytest.raises(fat.InputError, match="keeps state"):
        fat.make_loss(wrapper, "pgi", prior="bp", samples=8)(x, y)


def train(method, out, **settings):
    """47 training images: two batches of 16, and 15 that two ranks cannot halve."""
    settings = {"epochs": 2, "batch_size": 16, "lr": 0.05, "val_samples": 5, "watch_samples": 0} | settings
    settings |= {"model": "tests.support.tiny:tiny_resnet", "precision": "fp32", "progress": False}
    return fat.train(method, stripes(52), out=out, **settings, **quick(method))


@check("trades", "pgi", "law", "las-at", "free", "cat")
def weights_stay_equal_and_a_signal_to_one_rank_resumes_exactly(method, patch):
    review, take_step, reviewed = Engine.review, Engine._take_step, []

    def compared(engine, held_out):
        assert_same_state(*each(common_state(engine)))
        reviewed.append(int(engine.metrics.samples) // engine.method.updates_per_batch())
        log = review(engine, held_out)
        assert_same_state(*each(common_state(engine)))
        return log

    def signalled(engine, *args):
        take_step(engine, *args)
        if engine.steps == 1 and RANK:
            signal.raise_signal(signal.SIGTERM)

    patch.setattr(Engine, "review", compared)
    options = {"patience": 0, "pass_mark": 0} if method == "cat" else {}
    unbroken = train(method, f"{method}-unbroken", **options)
    assert reviewed == [46, 46]
    signal.signal(signal.SIGTERM, lambda *_: None)
    with patch.context() as inner, pytest.raises(Stopped, match="at step 1"):
        inner.setattr(Engine, "_take_step", signalled)
        train(method, method, **options)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not RANK:
        shutil.copytree(method, f"{method}-stopped")
    assert_same_run(train(method, method, **options), unbroken)


@check()
def bad_settings_are_refused_on_both(patch):
    with pytest.raises(fat.InputError, match="Ranks 0 and 1 differ in lr"):
        train("fgsm", "refused", lr=0.1 + RANK)
    with pytest.raises(fat.InputError, match="at least 2 images"):
        train("fgsm", "refused", batch_size=2)
    with pytest.raises(fat.InputError, match="other settings: seed"):
        train("law", "law", seed=5)


@check()
def evaluation_is_divided_and_equals_that_of_one_process(patch):
    model, (x, _) = tiny_resnet().double().eval(), batch(23, torch.float64)
    model.linear.bias.data -= model(x).mean(0)
    y, seen = model(x).argmax(1), []
    y[::6] = 0
    options = {"attacks": "clean,fgsm,pgd-3", "eps": 0.01, "keep_examples": True, "restarts": 2}
    options |= {"batch_size": 8}
    alone = fat.evaluate(model, x, y, **options)
    with joined(torch.device("cpu")) as ranks:
        shared = fat.evaluate(model, x, y, **options, ranks=ranks, on_progress=seen.append)
    assert 0 < alone.accuracy["pgd-3"] < alone.accuracy["clean"]
    assert_same_state(shared.correct, alone.correct)
    torch.testing.assert_close(shared.examples["pgd-3"], alone.examples["pgd-3"])
    ended = {now.attack: now.survivors for now in seen if now.done == now.total}
    assert ended == {name: right.sum() for name, right in alone.correct.items()}
    assert seen[0].total == (12, 11)[RANK]


@check()
def one_rank_prints_and_stores(patch):
    if not RANK:
        data = stripes(41)
        np.savez("data.npz", x_train=data.images, y_train=data.labels)
    each(None)
    commands = "train --data data.npz --model resnet8 --epochs 1 --batch-size 16 --out cli", "eval cli --json"
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        for command in commands:
            cli.app(command.split(), standalone_mode=False)
    if RANK:
        assert out.getvalue() == err.getvalue() == ""
    else:
        assert "ranks: 2, each with 8" in err.getvalue() and json.loads(out.getvalue())["samples"] == 4
    assert len(list(Path("cli/evaluations").iterdir())) == 1
    saved = read_tensors(Path("cli/resume.safetensors"))[0]
    assert not torch.equal(saved["generator.cpu"], saved["generator_1.cpu"])


def die_in_mid_run():
    take_step = Engine._take_step
    Engine._take_step = lambda engine, *args: (
        os._exit(9) if RANK and engine.steps else take_step(engine, *args)
    )
    cli.main(["train", "--data", "data.npz", "--model", "resnet8", "--batch-size", "16", "--out", "doomed"])


def main(names):
    outcomes = {}
    with joined(torch.device("cpu")):
        pass
    for name in names:
        torch.manual_seed(0)
        try:
            with pytest.MonkeyPatch.context() as patch:
                CHECKS[name](patch)
            outcomes[name] = ""
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(f"outcomes-{RANK}.json").write_text(json.dumps(outcomes))
        distributed.barrier()
    die_in_mid_run()


if __name__ == "__main__":
    main(sys.argv[1:])
