"""The official class, and RobustBench's benchmark on top of it."""

import copy
import enum
import functools
import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from fastcore_at import InputError
from fastcore_at.attacks import apgd
from fastcore_at.compat import AutoAttack, autoattack, benchmark, suite
from tests.compat.support import modes, problem
from tests.evaluation.support import LinearTask
from tests.support.tiny import assert_same_state


@pytest.fixture(autouse=True)
def _few_queries(monkeypatch):
    monkeypatch.setattr(autoattack, "_SquareSettings", functools.partial(autoattack._SquareSettings, 1, 20))


def shortened(adversary, steps=10):
    adversary.apgd.n_iter = adversary.apgd_targeted.n_iter = adversary.fab.n_iter = steps
    adversary.apgd_targeted.n_target_classes = adversary.fab.n_target_classes = 4
    adversary.square.n_queries = 20
    return adversary


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_the_standard_suite_agrees_with_pyautoattack_and_the_closed_form(pyautoattack, norm, tmp_path):
    task = LinearTask(5, norm.lower(), (3, 6, 6), count=24)
    adversary = AutoAttack(task.model.eval(), norm, task.eps, log_path=tmp_path / "log")
    found, labels = shortened(adversary).run_standard_evaluation(task.x, task.y, return_labels=True)
    reference = shortened(pyautoattack.AutoAttack(task.model, norm=norm, eps=task.eps, seed=0))
    _, expected = reference.run_standard_evaluation(task.x, task.y)
    assert torch.equal(labels == task.y, expected == task.y)
    assert torch.equal(labels == task.y, task.robust)
    assert torch.equal(labels, task.model(found).argmax(1))
    assert torch.equal((found != task.x).flatten(1).any(1), task.clean & ~task.robust)
    assert f"robust accuracy: {task.robust.float().mean():.2%}" in (tmp_path / "log").read_text()
    assert adversary.clean_accuracy(task.x, task.y) == int(task.clean.sum()) / 24


def test_each_gradient_attack_breaks_what_pyautoattacks_does_from_the_same_start(pyautoattack, monkeypatch):
    model, x, y = problem(24, dtype=torch.float32)
    names, noise = ["apgd-ce", "apgd-dlr", "apgd-t", "fab-t"], torch.randn_like(x[:1]).sign()
    monkeypatch.setattr(apgd, "on_sphere", lambda keys, like, norm: noise.expand_as(like))
    monkeypatch.setattr(torch, "rand", lambda shape: (noise.expand(shape) + 1) / 2)
    ours = shortened(AutoAttack(model, eps=0.012, attacks_to_run=names, version="custom", verbose=False), 5)
    theirs = shortened(pyautoattack.AutoAttack(model, eps=0.012, attacks=names, version="custom"), 5)
    assert ours.apgd.n_restarts == theirs.apgd.n_restarts == 5
    ours.apgd.n_restarts = theirs.apgd.n_restarts = 1
    found = ours.run_standard_evaluation_individual(x, y, return_labels=True)
    assert list(found) == names
    for name, (_, expected) in theirs.run_standard_evaluation_individual(x, y).items():
        assert torch.equal(found[name][1] == y, expected == y), name
        assert 0 < (expected == y).sum() < 24


def test_a_function_is_attacked_as_it_is_at_each_call(graphs):
    tasks = [LinearTask(3, count=12), LinearTask(3, count=12)]
    adversary = shortened(AutoAttack(lambda x: task.model(x), device="cpu", verbose=False))
    for task in tasks:
        adversary.epsilon = task.eps
        found = adversary.run_standard_evaluation(task.x, task.y)
        assert torch.equal(task.model(found).argmax(1) == task.y, task.robust)


def test_a_model_in_train_mode_is_scored_in_eval_mode_and_left_as_it_was(caplog):
    model, x, y = problem()
    before, generator = copy.deepcopy(model.train()), torch.get_rng_state()
    with torch.no_grad():
        found = shortened(AutoAttack(model, eps=0.3), 2).run_standard_evaluation(x, y)
    assert "train mode" in caplog.text and modes(model) == modes(before)
    assert_same_state(model.state_dict(), before.state_dict())
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(weight.grad is None for weight in model.parameters())
    assert (model.eval()(found).argmax(1) != y).all()


def test_a_resumed_run_returns_the_earlier_examples_too(tmp_path, monkeypatch):
    task = LinearTask(5, count=12)
    adversary = shortened(AutoAttack(task.model.eval(), eps=task.eps))
    first = adversary.run_standard_evaluation(task.x, task.y, state_path=tmp_path / "state")
    monkeypatch.setattr(suite.APGD, "advance", lambda *_: pytest.fail("it attacked again"))
    assert torch.equal(
        adversary.run_standard_evaluation(task.x, task.y, state_path=tmp_path / "state"), first
    )
    assert not torch.equal(first, task.x)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"attacks_to_run": ["square"]}, "version='custom'"),
        ({"version": "rand"}, "'standard' or 'custom'"),
        ({"norm": "L1"}, "'Linf' or 'L2'"),
        ({"is_tf_model": True}, "TensorFlow"),
        ({"version": "custom"}, "is empty"),
        ({"version": "custom", "attacks_to_run": ["fab"]}, "'fab-t'"),
        ({"eps": 8}, "8/255"),
    ],
)
def test_refusals(options, message):
    task = LinearTask(5, count=4)
    with pytest.raises(InputError, match=message):
        AutoAttack(task.model, **options).run_standard_evaluation(task.x, task.y)


def test_a_setting_that_we_lack_is_not_ignored():
    with pytest.raises(AttributeError, match="p_init"):
        AutoAttack(nn.Identity()).square.p_init = 0.3


def test_benchmark_scores_the_first_test_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data" / "cifar-10-batches-py").mkdir(parents=True)
    # Class 0 wins above a brightness of 0.5: one image is wrong, one is within eps, and two are safe.
    pixels = np.array([100, 131, 200, 220, 0], np.uint8)[:, None].repeat(3072, 1)
    (folder / "test_batch").write_bytes(pickle.dumps({"data": pixels, "labels": [0] * 5}))
    model = nn.Sequential(nn.Flatten(), head := nn.Linear(3072, 2)).eval()
    head.weight.data = torch.tensor([[1 / 3072], [0.0]]).repeat(1, 3072)
    head.bias.data = torch.tensor([0, 0.5])

    threat = enum.Enum("ThreatModel", {"Linf": "Linf"}).Linf
    assert benchmark(model, 4, "cifar10", threat, True, "mine", eps=8 / 255) == (0.75, 0.5)
    assert "Clean accuracy: 75.00%\nAdversarial accuracy: 50.00%" in capsys.readouterr().out
    assert json.loads((tmp_path / "model_info/cifar10/Linf/mine.json").read_text())["autoattack_acc"] == 0.5


@pytest.mark.parametrize(
    "options, message",
    [
        ({"eps": None}, "needs eps"),
        ({"to_disk": True}, "model_name"),
        ({"threat_model": "corruptions"}, "'Linf' or 'L2'"),
        ({"dataset": "imagenet"}, "'cifar10' or 'cifar100'"),
        ({"preprocessing": "Res256Crop224"}, "inside the model"),
    ],
)
def test_benchmark_refusals(options, message):
    with pytest.raises(InputError, match=message):
        benchmark(nn.Identity(), **{"eps": 0.03, **options})
