import mmap
import sys
import time

import pytest
import torch

from fastcore_at.engine import capture
from fastcore_at.errors import InputError
from fastcore_at.methods.random_starts import FgsmRs
from fastcore_at.training.board import Board
from fastcore_at.training.usage import Usage


def test_each_epoch_records_the_hardware_and_the_peak_memory(train):
    for row in train(device="cpu").history:
        assert f"{torch.get_num_threads()} thread" in row["hardware"] and row["peak_memory"] > 2**26


def test_several_ranks_are_other_hardware_than_one():
    one, four = (Usage(torch.device("cpu"), ranks).read()["hardware"] for ranks in (1, 4))
    assert four == f"4 x {one}"


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_peak_outlasts_the_memory_and_starts_anew_with_each_run(name):
    usage, size = Usage(device := torch.device(name)), 2**28
    usage.restart()
    before = usage.read()["peak_memory"]
    if name == "cuda":
        torch.ones(size, dtype=torch.uint8, device=device)
    else:
        # Not from the heap, which keeps what is freed.
        with mmap.mmap(-1, size) as block:
            block[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
    assert usage.read()["peak_memory"] > before + size / 2
    usage.restart()
    assert usage.read()["peak_memory"] < before + size / 2


def test_tensorboard_gets_each_epoch_once_also_after_a_restart(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(tensorboard=True)

    def logged(tag):
        scalars = events.EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars(tag)
        return [(scalar.step, pytest.approx(scalar.value)) for scalar in scalars]

    assert [(row["epoch"], row["train"]["loss"]) for row in run.history] == logged("train/loss")
    assert logged("validation/live/pgd-10")[-1] == (2, run.history[-1]["validation"]["live"]["pgd-10"])
    with Board(run, True).opened(run.history[:1]):
        pass
    assert [step for step, _ in logged("train/loss")] == [1]
    # Logging is no part of what makes a run the same one.
    assert train(tensorboard=False).history == run.history


def test_without_tensorboard_only_a_run_that_asks_for_it_is_refused(train, monkeypatch, workdir):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        train(tensorboard=True)
    assert not (train(epochs=1).path / "tensorboard").exists()


def test_start_up_is_not_counted_as_training(train, graphs, monkeypatch):
    """Or the first cell of a sweep, which fills the caches, would look the slowest."""
    clock, real_capture = [0.0], capture.capture

    def slow_capture(*args, **options):
        clock[0] += 1000
        return real_capture(*args, **options)

    monkeypatch.setattr(capture, "capture", slow_capture)
    monkeypatch.setattr(time, "perf_counter", lambda real=time.perf_counter: real() + clock[0])
    (row,) = train(model="tests.support.tiny:tiny_resnet", epochs=1).history
    assert 0 < row["seconds"] < 1000 < row["start_up_seconds"]


def test_a_cpus_first_step_at_each_shape_counts_as_a_warm_one(train, monkeypatch):
    clock, seen, loss = [0.0], set(), FgsmRs.loss

    def timed_loss(self, network, batch):
        clock[0] += len(batch.y) + 1000 * (len(batch.y) not in seen)
        seen.add(len(batch.y))
        return loss(self, network, batch)

    monkeypatch.setattr(FgsmRs, "loss", timed_loss)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    rows = train(method="fgsm-rs", model="tests.support.tiny:tiny_resnet", device="cpu").history
    assert [(row["seconds"], row["start_up_seconds"]) for row in rows] == [(87, 2000)] * 2


@pytest.mark.parametrize("decay, kept", [(0.1, "average"), (0.999, "live")], ids=["warm", "lagging"])
def test_a_warm_average_is_not_passed_over_for_a_point_of_clean_accuracy(decay, kept, train, monkeypatch):
    scores = iter([{"clean": 84.3, "fgsm": 60.4, "pgd-10": 57.3}, {"clean": 83.3, "pgd-10": 58.1}])
    monkeypatch.setattr("fastcore_at.training.validation.Validator.score", lambda *_: next(scores))
    run = train(model="tests.support.tiny:tiny_resnet", epochs=1, averaging="ema", ema_decay=decay)
    assert run.best.weights == kept
