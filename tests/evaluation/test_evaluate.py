import copy
import itertools
import json

import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.evaluation import attack_names
from fastcore_at.evaluation.results import Evaluation
from tests.evaluation.support import LinearTask, Wrapped, assert_true_examples, self_labelled
from tests.support.tiny import assert_same_state, batch, tiny_resnet, with_dropout

each_norm = pytest.mark.parametrize("norm", ["linf", "l2"])


@each_norm
@pytest.mark.parametrize("classes", [2, 3, 8, 10])
def test_autoattack_gives_a_linear_models_exact_robust_accuracy(norm, classes):
    task = LinearTask(classes, norm)
    result = task.evaluate("clean,aa", keep_examples=True)
    assert 0.2 < task.robust.float().mean() < 0.8
    assert torch.equal(result.correct["clean"], task.clean)
    assert torch.equal(result.correct["aa"], task.robust)
    assert_true_examples(task.model, task.x, task.y, result)
    targets = min(classes - 1, 9)
    assert [(stage.attack, stage.steps, stage.restarts, stage.targets) for stage in result.stages["aa"]] == [
        ("apgd-ce", 100, 1, 0),
        ("apgd-t", 100, 1, targets),
        ("fab-t", 100, 1, targets),
        ("square", 5000, 1, 0),
    ]
    assert (result.titles["aa"] == "AutoAttack") == (classes >= 4)
    assert not result.warnings


@each_norm
@pytest.mark.parametrize("scale", [1.0, 1e4], ids=["mild", "saturated softmax"])
def test_each_gradient_attack_is_exact_on_two_classes(norm, scale):
    task = LinearTask(2, norm, count=103, scale=scale)
    result = task.evaluate("fgsm,pgd-40,cw-40,apgd-ce,apgd-t,fab-t", batch_size=64, keep_examples=True)
    # FAB aims a little past the boundary.
    assert torch.equal(
        *(right[task.distance < 0.99 * task.eps] for right in (result.correct.pop("fab-t"), task.robust))
    )
    assert all(torch.equal(right, task.robust) for right in result.correct.values())
    assert result.accuracy["pgd-40"] == result.worst_case == 100 * int(task.robust.sum()) / 103
    assert result.protocol.step_size == task.eps / 4


@each_norm
def test_every_attack_returns_true_examples(norm, short_square):
    x, y = self_labelled(model := tiny_resnet(), 12)
    names, eps = "fgsm,pgd-3,cw-3,apgd-ce,apgd-t,fab-t,square", 0.05 if norm == "linf" else 0.7
    result = fat.evaluate(model, x, y, names, eps=eps, norm=norm, restarts=2, keep_examples=True)
    assert max(result.accuracy.values()) < 80
    assert_true_examples(model, x, y, result)


@each_norm
@pytest.mark.parametrize("shape", [(7,), (3, 5), (1, 1, 1), (2, 11, 6), (2, 2, 3, 4)], ids=str)
def test_any_shape_is_attacked(norm, shape, short_square):
    task = LinearTask(2, norm, shape, count=30)
    result = task.evaluate("cw-20,square", keep_examples=True, eps=task.eps)
    assert torch.equal(result.correct["cw-20"], task.robust)
    assert task.robust.sum() <= result.correct["square"].sum() < task.clean.sum()
    assert_true_examples(task.model, task.x, task.y, result)


def test_one_sample_or_none_left_is_enough(short_square):
    task = LinearTask(12)
    for right in (task.robust, task.clean & ~task.robust, ~task.clean):
        x, y = task.x[right][:1], task.y[right][:1]
        result = fat.evaluate(task.model, x, y, "aa", eps=task.eps, keep_examples=True)
        assert result.accuracy["aa"] == (100 if right is task.robust else 0)
        assert result.stages["aa"][1].targets == 9
        assert_true_examples(task.model, x, y, result)


@pytest.mark.parametrize(
    "forward",
    [lambda model, x: model(x.sub_(0.5) + 0.5), lambda model, x: model(x).squeeze()],
    ids=["changes its input", "squeezes"],
)
def test_a_careless_model_gets_its_true_score(forward, short_square):
    task = LinearTask(count=20)
    result = task.evaluate("pgd-20,square", Wrapped(task.model, forward), batch_size=1, keep_examples=True)
    assert torch.equal(result.correct["pgd-20"], task.robust) and not result.warnings
    assert_true_examples(task.model, task.x, task.y, result)


def test_more_restarts_only_lower_the_score_and_eps_0_is_clean():
    task = LinearTask(count=200)
    one, many = (task.evaluate("pgd-1", eps=0.2, step_size=0, restarts=n).correct["pgd-1"] for n in (1, 9))
    assert (many <= one).all() and many.sum() < one.sum()
    assert all(torch.equal(right, task.clean) for right in task.evaluate("paper", eps=0).correct.values())


def test_suites_keep_their_definitions_and_names():
    assert attack_names("pgd-20, Paper") == ["pgd-20", "clean", "pgd-10", "pgd-50", "cw-20", "aa"]
    result = LinearTask(10).evaluate("aa-quick,apgd-t", restarts=3, eps=0)
    assert [(stage.attack, stage.restarts) for stage in result.stages["aa-quick"]] == [
        ("apgd-ce", 1),
        ("apgd-t", 1),
    ]
    assert result.stages["apgd-t"][0].restarts == 3
    assert "autoattack" not in json.dumps(result.to_dict()).lower()


def test_progress_counts_each_stages_work_and_survivors():
    task, seen = LinearTask(10), []
    result = task.evaluate("aa-quick", batch_size=32, on_progress=seen.append)
    stages = {name: list(each) for name, each in itertools.groupby(seen, lambda progress: progress.stage)}
    assert list(stages) == ["clean", "apgd-ce", "apgd-t"]
    survivors = [int(task.clean.sum()), *(stage.survivors for stage in result.stages["aa-quick"])]
    assert [each[-1].survivors for each in stages.values()] == survivors
    assert survivors[0] > survivors[1] > survivors[2]
    for each in stages.values():
        done = [progress.done for progress in each]
        assert done == sorted(done) and done[0] < done[-1] == each[-1].total


@pytest.mark.parametrize("right, expected", [(0, (0, 3.70)), (50, (40.38, 59.62)), (81, (72.22, 87.49))])
def test_intervals_are_wilsons(right, expected):
    result = Evaluation({"aa": torch.arange(100) < right}, torch.zeros(100), None)
    assert result.intervals["aa"] == pytest.approx(expected, abs=0.01)


def test_a_success_at_any_iterate_counts():
    class Notch(nn.Module):
        """Wrong only near 0.52. A step of 0.04 from there leaves the notch again."""

        def forward(self, x):
            lead = (x.flatten(1) - 0.52).abs() - 0.005
            return torch.cat([lead, torch.zeros_like(lead)], 1)

    x, y = torch.full((400, 1, 1, 1), 0.5), torch.zeros(400, dtype=torch.int64)
    accuracy = fat.evaluate(Notch(), x, y, "pgd-1", eps=0.04, step_size=0.04).accuracy["pgd-1"]
    # The start lands in the notch one time in eight, and so does the step.
    assert accuracy == pytest.approx(75, abs=6)


def test_ties_and_nan_are_wrong():
    task = LinearTask()
    model, x, y = task.model, task.x, task.y
    for value in (0.0, torch.nan):
        nn.init.constant_(model[1].weight, value), nn.init.zeros_(model[1].bias)
        assert fat.evaluate(model, x, y * 0).accuracy == {"clean": 0, "pgd-10": 0}


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_nothing_of_the_callers_changes(context, short_square):
    x, y = self_labelled(model := with_dropout(), 16)
    model.train()[1].eval()
    options = {"attacks": "pgd-10,square", "eps": 0.01}
    expected = fat.evaluate(copy.deepcopy(model).eval(), x, y, **options).accuracy
    assert 0 < expected["pgd-10"] < 100
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with context(), torch.autocast("cpu"):
        assert fat.evaluate(model, x.clone(), y.clone(), **options).accuracy == expected
        # Under inference_mode, these weights are of a kind that autograd refuses.
        assert fat.evaluate(copy.deepcopy(model), x, y, **options).accuracy == expected
    assert_same_state(model.state_dict(), state)
    assert [layer.training for layer in model][:3] == [True, False, True]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_half_model_is_scored_in_fp32_and_left_half():
    task = LinearTask()
    model, x, y = task.model, task.x, task.y
    model.bfloat16()
    assert fat.evaluate(model, x, y).accuracy == fat.evaluate(copy.deepcopy(model).float(), x, y).accuracy
    assert model[1].weight.dtype == torch.bfloat16


def test_balanced_accuracy_weighs_classes_alike():
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 3))
    model[1].weight.data.zero_(), model[1].bias.data.copy_(torch.tensor([1.0, 0, 0]))
    result = fat.evaluate(model, torch.zeros(10, 1, 1, 1), torch.tensor([0] * 9 + [2]), "clean")
    assert (result.accuracy["clean"], result.balanced_accuracy["clean"]) == pytest.approx((90, 50))


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"eps": 8}, "8/255"),
        ({"step_size": 2}, "2/255"),
        ({"eps": 128, "norm": "l2"}, "128/255"),
        ({"attacks": "pgd-0"}, "from 1 to 1,000,000 steps"),
        ({"attacks": f"cw-{10**12}"}, "from 1 to 1,000,000 steps"),
        ({"attacks": "pgd-10^12"}, "Unknown attack"),
        ({"attacks": []}, "Unknown attack"),
        ({"precision": "fp8"}, "one of auto"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(192, 1))}, "one output"),
        ({"resume": "no/such/folder/file"}, "folder that exists"),
        ({"restarts": 0}, "at least 1"),
        ({"restarts": 10**12}, "at most 10,000"),
        ({"x": torch.randn(8, 3, 8, 8)}, r"\[0, 1\]"),
        ({"y": torch.full((8,), 4)}, "classes 0 to 3"),
    ],
)
def test_bad_input_is_refused(options, cause):
    x, y = batch()
    with pytest.raises(fat.InputError, match=cause):
        fat.evaluate(**{"model": tiny_resnet(), "x": x, "y": y, **options})
