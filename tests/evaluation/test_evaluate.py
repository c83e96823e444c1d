import copy

import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.engine.network import ModelNetwork
from tests.support.tiny import assert_same_state, batch, tiny_resnet, with_dropout


def linear_task(scale=1.0, count=203):
    """Two classes, on images far from the faces of the box, so that robust accuracy has a closed form."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2, bias=False))
    with torch.no_grad():
        model[1].weight.sub_(model[1].weight.mean(1, keepdim=True)).mul_(scale)
    x = 0.3 + 0.4 * torch.rand(count, 3, 4, 4)
    direction = (model[1].weight[1] - model[1].weight[0]).detach()
    y = (x.flatten(1) @ direction > 0).long()
    y[:20] = 1 - y[:20]
    return model, x, y, (x.flatten(1) @ direction) * (2 * y - 1), direction


@pytest.mark.parametrize("norm, dual, eps", [("linf", 1, 0.01), ("l2", 2, 0.06)])
@pytest.mark.parametrize("scale", [1.0, 1e4], ids=["mild", "saturated softmax"])
def test_a_linear_model_gets_its_exact_robust_accuracy(norm, dual, eps, scale):
    model, x, y, margin, direction = linear_task(scale)
    result = fat.evaluate(model, x, y, ["clean", "fgsm", "pgd-40"], eps=eps, norm=norm, batch_size=64)
    robust = margin > eps * direction.norm(dual)
    assert 0.2 < robust.float().mean() < 0.8
    assert torch.equal(result.correct["clean"], margin > 0)
    assert torch.equal(result.correct["fgsm"], robust)
    assert torch.equal(result.correct["pgd-40"], robust)
    assert result.accuracy["pgd-40"] == result.worst_case == 100 * int(robust.sum()) / 203
    assert result.protocol.step_size == eps / 4


def test_more_restarts_only_lower_the_score_and_eps_0_is_clean():
    model, x, y, _, _ = linear_task()
    one, many = (
        fat.evaluate(model, x, y, "pgd-1", eps=0.05, step_size=0, restarts=n).correct["pgd-1"] for n in (1, 9)
    )
    assert (many <= one).all() and many.sum() < one.sum()
    assert len(set(fat.evaluate(model, x, y, "clean,pgd-3", eps=0).accuracy.values())) == 1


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
    model, x, y, _, _ = linear_task()
    for value in (0.0, torch.nan):
        nn.init.constant_(model[1].weight, value)
        assert fat.evaluate(model, x, y * 0).accuracy == {"clean": 0, "pgd-10": 0}


def test_scores_are_taken_on_the_plain_model_whatever_searches():
    model, x, y, margin, _ = linear_task()
    always_wrong = copy.deepcopy(model)
    always_wrong[1].weight.data *= -1
    result = fat.evaluate(model, x, y, eps=0, search=ModelNetwork(always_wrong, torch.bfloat16))
    assert torch.equal(result.correct["pgd-10"], margin > 0)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_nothing_of_the_callers_changes(context):
    model, (x, y) = with_dropout(), batch(16)
    model[1].eval()
    expected = fat.evaluate(copy.deepcopy(model).eval(), x, y).accuracy
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with context(), torch.autocast("cpu"):
        assert fat.evaluate(model, x.clone(), y.clone()).accuracy == expected
    assert_same_state(model.state_dict(), state)
    assert [layer.training for layer in model][:3] == [True, False, True]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_half_model_is_scored_in_fp32_and_left_half():
    model, x, y, _, _ = linear_task()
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
        ({"attacks": "pgd-0"}, "Unknown attack"),
        ({"attacks": []}, "Unknown attack"),
        ({"restarts": 0}, "at least 1"),
        ({"x": torch.randn(8, 3, 8, 8)}, r"\[0, 1\]"),
        ({"y": torch.full((8,), 4)}, "classes 0 to 3"),
    ],
)
def test_bad_input_is_refused(options, cause):
    x, y = batch()
    with pytest.raises(fat.InputError, match=cause):
        fat.evaluate(tiny_resnet(), **{"x": x, "y": y, **options})
