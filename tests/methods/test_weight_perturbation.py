"""Weight perturbation as a part: any method takes it, with any optimiser."""

import copy

import pytest
import torch
from torch.nn import functional as F

import fastcore_at as fat
from examples.my_method import Remembered
from fastcore_at.methods import METHODS
from tests.support.tiny import assert_same_state, batch, gentle, quick, sgd, tiny_resnet


def trained(name, share):
    torch.manual_seed(0)
    model = tiny_resnet().double()
    options = {**gentle(name), **quick(name), "weight_perturbation": share, "perturb_from": 0}
    options |= {"adaptive": True} if name == "elle" else {}
    step = fat.make_step(model, sgd(model), name, samples=8, epochs=3, **options)
    step(*batch(dtype=torch.float64), torch.arange(8))
    return model.state_dict() | step.state_dict()


@pytest.mark.parametrize("name", [name for name in METHODS if name != "trades-awp"])
def test_it_acts_on_every_method_and_its_first_pass_leaves_no_trace(name):
    plain, slight, usual = (trained(name, share) for share in (0, 1e-30, 0.05))
    assert not torch.allclose(usual["linear.weight"], plain["linear.weight"], rtol=0, atol=1e-6)
    # A pass that the attack kept is made again, which moves the running statistics once more.
    method = METHODS[name]()
    if getattr(method, "min_max", False) or getattr(method, "keeps_start", bool)():
        plain = {key: plain[key] for key in plain if "running_" not in key and "tracked" not in key}
    assert_same_state({key: slight[key] for key in plain}, plain, 1e-9)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda model: torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1),
        lambda model: torch.optim.SGD(
            [{"params": model.layer1.parameters(), "lr": 0.3}, {"params": model.linear.parameters()}],
            lr=0.1,
            momentum=0.9,
            weight_decay=0.1,
        ),
    ],
    ids=["adam", "sgd on some layers"],
)
def test_the_step_acts_on_perturbed_weights_and_the_average_on_plain_ones(make_optimizer, graphs):
    ours = tiny_resnet().double()
    theirs, average = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    options = {"weight_perturbation": 0.1, "averaging": "ema", "ema_decay": 0.5}
    step, optimizer = fat.make_step(ours, make_optimizer(ours), "standard", **options), make_optimizer(theirs)
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.ndim > 1]
    for _ in range(3):
        x, y = batch(dtype=torch.float64)
        step(x, y)
        buffers = {name: buffer.clone() for name, buffer in theirs.named_buffers()}
        slopes = torch.autograd.grad(
            F.cross_entropy(torch.func.functional_call(theirs, buffers, x), y), weights
        )
        moves = [0.1 * w.detach().norm() * g / g.norm() for w, g in zip(weights, slopes, strict=True)]
        torch._foreach_add_([w.data for w in weights], moves)
        theirs.zero_grad()
        F.cross_entropy(theirs(x), y).backward()
        optimizer.step()
        torch._foreach_sub_([w.data for w in weights], moves)
        for key, value in theirs.state_dict().items():
            average[key] = (average[key] + value) / 2 if value.is_floating_point() else value
    assert step.captured
    assert_same_state(ours.state_dict(), theirs.state_dict(), 1e-9)
    assert_same_state(step.averaged_state_dict(), average, 1e-9)


def test_a_method_that_would_ignore_it_is_refused():
    model = tiny_resnet()
    step = fat.make_step(model, sgd(model), Remembered, samples=8, weight_perturbation=0.01)
    with pytest.raises(fat.InputError, match=r"self\.minimize"):
        step(*batch(), torch.arange(8))
