"""LAS's look-ahead leaves no trace, its policy can learn, and its draws are what it logs."""

import copy
import math

import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.attacks import Noise
from fastcore_at.kernels import make_key
from fastcore_at.methods import Las, create_method
from fastcore_at.methods.strategy import Head, Heads
from fastcore_at.methods.trades import Mart
from tests.support.tiny import assert_same_state, batch, quick, sgd, stripes, tiny_resnet


@pytest.mark.parametrize("name", ["las-at", "las-trades", "las-awp", "ohl"])
def test_a_strategy_step_leaves_the_classifier_and_its_optimiser_untouched(name, monkeypatch):
    model = tiny_resnet()
    optimizer, checked = sgd(model), []
    step = fat.make_step(model, optimizer, name, averaging="ema", **quick(name) | {"strategy_every": 1})
    improve, mark = Las._improve_strategy, Las._mark

    def snapshot():
        momenta = {n: state["momentum_buffer"] for n, state in enumerate(optimizer.state.values())}
        average = {key: value for key, value in step.state_dict().items() if key.startswith("average")}
        return copy.deepcopy(model.state_dict() | momenta | average)

    def watched(*args):
        checked.append(snapshot())
        improve(*args)
        assert_same_state(snapshot(), checked[-1])

    def moved(*args):
        for key in ("conv1.weight", "bn1.running_mean"):
            assert not torch.equal(snapshot()[key], checked[-1][key])
        return mark(*args)

    monkeypatch.setattr(Las, "_improve_strategy", watched)
    monkeypatch.setattr(Las, "_mark", moved)
    for _ in range(2):
        step(*batch())
    assert len(checked) == 2


def test_the_look_ahead_has_each_groups_rate_under_any_optimiser():
    model = tiny_resnet().double()
    groups = [{"params": model.conv1.parameters(), "lr": 0.3}, {"params": model.linear.parameters()}]
    network = fat.make_step(model, torch.optim.Adam(groups, 0.1, weight_decay=0.5), "standard").network
    before = copy.deepcopy(model.state_dict())
    with network.ahead(lambda: model.conv1.weight.sum() + 2 * model.linear.bias.sum()):
        expected = {
            "conv1.weight": 0.85 * before["conv1.weight"] - 0.3,
            "linear.bias": 0.95 * before["linear.bias"] - 0.2,
        }
        assert_same_state(model.state_dict(), before | expected, 1e-12)
    assert_same_state(model.state_dict(), before)


class Bump(nn.Module):
    """Its loss peaks where the first pixel is 0.5, so a step can be too long as well as too short."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return 40 * (x[:, 0, 0, :1] - 0.5).abs() * x.new_tensor([1, 0]) + self.bias


class Reader(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(1, num_classes)
        nn.init.zeros_(self.weight)

    def forward(self, x):
        return super().forward(20 * (x[:, 0, 0, :1] - 0.425))


@pytest.mark.parametrize("estimator, size, batches", [("centered", 32, 200), ("published", 2, 400)])
def test_the_policy_learns_an_action_that_depends_on_the_image(estimator, size, batches):
    """The strongest step is 0.05 from a pixel of 0.45, and 0.1 from one of 0.4."""
    model = Bump()
    space = {"eps": 0.4, "eps_range": (8, 8), "steps_range": (1, 1), "step_range": (1, 2), "init": "zero"}
    policy = {"strategy_model": f"{__name__}:Reader", "strategy_every": 1, "estimator": estimator}
    step = fat.make_step(model, sgd(model, lr=0), "advhp", strategy_lr=0.5, **space, **policy)
    x, y = torch.tensor([0.45, 0.4] * (size // 2)).view(-1, 1, 1, 1), torch.zeros(size, dtype=torch.int64)
    for _ in range(batches):
        step(x, y)
    short, long = step.close_epoch([(x, y)])["strategy"]["step"]["expected"][:2]
    assert short < 0.055 and long > 0.095


def test_each_head_is_drawn_from_its_own_softmax():
    odds = torch.tensor([0.7, 0.2, 0.1, 0.25, 0.75])
    heads = Heads({"first": Head(3, 5, 0.5), "second": Head(0, 1)})
    choice = heads.draw((odds.log() + torch.tensor([1, 1, 1, 9, 9])).expand(20000, 5), Noise(make_key(0)))
    both = (choice.values["first"] == 1.5) & (choice.values["second"] == 1)
    torch.testing.assert_close(choice.chosen.mean(0), odds, rtol=0, atol=0.01)
    assert float(both.float().mean()) == pytest.approx(0.7 * 0.75, abs=0.01)
    assert choice.log_probability()[both].exp().tolist() == pytest.approx([0.7 * 0.75] * int(both.sum()))


@pytest.mark.parametrize("name", ["las-trades", "las-uniform"])
def test_each_epoch_logs_its_strategies(name, tmp_path):
    settings = {"model": "tests.support.tiny:tiny_resnet", "epochs": 2, "batch_size": 32, "eps": "4/255"}
    run = fat.train(name, stripes(), out=tmp_path, progress=False, **settings, **quick(name))
    low, high = create_method(name).eps_range
    for row in run.history:
        heads = row["method"]["strategy"]
        assert list(heads) == ["eps", "steps", "step", "kl"][: 3 + (name == "las-trades")]
        assert heads["eps"]["values"] == pytest.approx([levels / 510 for levels in range(low, high + 1)])
        for head in heads.values():
            assert (len(head["counts"]), sum(head["counts"])) == (len(head["values"]), 87)
            assert len(head["drawn"]) == len(head["expected"]) == 4
            assert set(head["drawn"]) <= set(head["values"])
            gap = math.log(len(head["values"])) - head["entropy"]
            assert abs(gap) < 1e-5 if name == "las-uniform" else 1e-4 < gap < 0.3
        assert (row["method"].get("reward", 0) > 0) == (name == "las-trades")


def test_it_wraps_any_multi_step_method():
    class LasMart(Las, Mart):
        steps_range = (2, 2)

    def trained(method, **options):
        torch.manual_seed(0)
        model = tiny_resnet().double()
        fat.make_step(model, sgd(model), method, init="zero", **options)(*batch(dtype=torch.float64))
        return model.state_dict()

    assert (LasMart.init, LasMart().init, LasMart().passes()) == ("normal", "normal", (4, 2, 2))
    one_choice = trained(LasMart, policy="uniform", eps_range=(8, 8), step_range=(5, 5))
    assert_same_state(one_choice, trained("mart", steps=2, step_scale=5 / 8), 1e-12)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"policy": "uniform", "estimator": "centered"}, "estimator does nothing"),
        ({"robust_weight": 0, "ahead_restarts": 3}, "ahead_restarts does nothing"),
        ({"robust_weight": 0, "clean_weight": 0, "strength_weight": 0}, "no reward"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, cause):
    create_method("las-at", las_preset="paper", policy="uniform")
    with pytest.raises(fat.InputError, match=cause):
        create_method("las-at", **options)
