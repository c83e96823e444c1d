"""A run that stops, for any reason, goes on to the same bits."""

import sys
from pathlib import Path

import pytest
import torch

import fastcore_at as fat
from fastcore_at.methods import METHODS
from fastcore_at.training import folder, state
from fastcore_at.training.loop import Loop
from tests.support.runs import assert_same_run
from tests.support.tiny import gentle, quick, stripes, with_dropout

ROOT = Path(__file__).parents[2]
DROPOUT = "tests.support.tiny:with_dropout"


class Crash(BaseException):
    pass


VARIANTS = {name: {"method": name, **gentle(name), **quick(name)} for name in METHODS}
# The lesson then rises, and goes back to an earlier epoch's weights, within the run.
VARIANTS["cat"] |= {"first_lesson": 1, "patience": 1, "pass_mark": 0, "lr": 1e-5}
VARIANTS |= {
    "dropout": {"model": DROPOUT},
    "fp16": {"precision": "fp16"},
    "adamw": {"optimizer": "adamw", "mix": "cutmix", "auto_augment": True},
    "muon": {
        "optimizer": "muon",
        "whiten": True,
        "dirac": True,
        "method": "pgd",
        "steps": 2,
        "cheap_until": 0.5,
    },
    "nesterov": {"nesterov": True, "clip_norm": 1, "method": "elle", "adaptive": True},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_run_that_keeps_crashing_equals_an_unbroken_one(variant, train, monkeypatch):
    settings = {"model": "tests.support.tiny:tiny_resnet", "schedule": "cyclic", "lr": 0.05, "epochs": 3}
    settings |= {"batch_size": 32, "validations": 2, **VARIANTS[variant]}
    unbroken, save, saves, crashes = train(out="unbroken", **settings), state.State.save, [], 0

    def flaky_save(self, path):
        saves.append(path)
        if len(saves) % 5 == 0:
            raise Crash
        save(self, path)

    monkeypatch.setattr(state.State, "save", flaky_save)
    monkeypatch.setattr("fastcore_at.training.loop.Loop._save_if_due", saving_once_a_step())
    for _ in range(20):
        try:
            broken = train(**settings)
            break
        except Crash:
            crashes += 1
    assert crashes >= 2
    assert_same_run(broken, unbroken)


def saving_once_a_step():
    def save(loop):
        if getattr(loop, "saved_step", None) != loop._engine.steps:
            loop.saved_step = loop._engine.steps
            loop._save()

    return save


def test_a_run_that_stops_while_validating_closes_each_epoch_once(train, monkeypatch):
    settings = {"model": "tests.support.tiny:tiny_resnet", "epochs": 4, "batch_size": 32, **VARIANTS["cat"]}
    unbroken, inspect, stopped = train(out="unbroken", **settings), Loop._inspect, set()

    def stop_once(loop, epochs_done):
        if epochs_done not in stopped:
            stopped.add(epochs_done)
            loop._save()
            raise Crash
        return inspect(loop, epochs_done)

    monkeypatch.setattr(Loop, "_inspect", stop_once)
    for _ in range(4):
        with pytest.raises(Crash):
            train(**settings)
    assert_same_run(train(**settings), unbroken)
    assert [row["method"]["lesson"] for row in unbroken.history] == [1, 1, 2, 2]


def test_a_captured_run_equals_an_uncaptured_one(train, graphs):
    captured, recorded = train(model=DROPOUT), graphs.recorded
    assert_same_run(captured, train(model=DROPOUT, out="eager", capture=False))
    assert graphs.recorded == recorded


def test_validation_keeps_its_graphs_from_epoch_to_epoch(train, graphs):
    train(epochs=4, validations=2, precision="fp32")
    # Two batch sizes of the step, and FGSM, PGD-5 and PGD-10.
    assert graphs.recorded == 2 + 3


def files(run):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in run.path.glob("[!.]*")}


def test_a_finished_run_is_left_alone_wherever_its_data_has_moved(train, capsys):
    run = train()
    Path("stripes.beton").rename("cifar10.beton")
    for _ in ("with its resume state", "without"):
        before = files(run)
        train(data="cifar10.beton", device="cpu")
        assert files(run) == before
        assert "already finished" in capsys.readouterr().err
        run.tensors_path("resume").unlink(missing_ok=True)


@pytest.mark.parametrize(
    "change, named",
    [
        ({"lr": 0.05, "eps": "4/255"}, r"lr \(0.1 there, 0.05 now\); eps"),
        ({"method": "pgd"}, "method"),
        ({"data": stripes(seed=1)}, "the content of data"),
        ({"val_data": stripes(20, seed=1)}, "the content of val_data"),
    ],
)
def test_other_settings_are_refused_by_name(change, named, train):
    before = files(run := train())
    with pytest.raises(fat.InputError, match=named):
        train(**change)
    assert files(run) == before


METHOD_SOURCE = """
from fastcore_at.methods import Method, Outcome

def weight():
    return {}

class Mine(Method):
    def loss(self, network, batch):
        logits = network(batch.x).logits
        return Outcome(weight() * self.cross_entropy(logits, batch), logits)
"""


def test_a_custom_methods_source_is_a_setting(train, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())

    def train_with(weight):
        Path("my_method.py").write_text(METHOD_SOURCE.format(weight))
        sys.modules.pop("my_method", None)
        train(method="my_method:Mine")

    train_with("1")
    train_with("1")
    with pytest.raises(fat.InputError, match="the content of method"):
        train_with("0.25")


def test_another_model_of_the_same_shapes_is_another_run(train):
    train(model=with_dropout())
    train(model=with_dropout())
    other = with_dropout()
    other[2] = torch.nn.Tanh()
    with pytest.raises(fat.InputError, match="the content of model"):
        train(model=other)


def test_two_runs_cannot_share_a_folder(train):
    with folder.locked(folder.Run(Path("run"))), pytest.raises(fat.InputError, match="Another process"):
        train()


def test_somebody_elses_files_are_not_overwritten(train):
    Path("config.toml").write_text("epochs = 1\n")
    with pytest.raises(fat.InputError, match="would overwrite its config"):
        train(out=".")


def test_the_stored_config_repeats_the_run(train):
    first = train(method="fgsm-rs", eps="4/255", seed=3, mean="0.5", std="0.2", schedule="onecycle")
    assert_same_run(fat.train(config=first.config_path, out="again"), first)
    assert (
        train(seed=4, out="other").tensors_path("last").read_bytes()
        != first.tensors_path("last").read_bytes()
    )
