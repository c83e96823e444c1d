"""Each method's update equals its definition, in float64."""

import copy
import dataclasses
from functools import partial

import pytest
import torch

import fastcore_at as fat
from fastcore_at import kernels
from fastcore_at.methods import METHODS, create_method
from tests.methods import transcriptions as naive
from tests.support.tiny import assert_same_state, batch, sgd, tiny_resnet

CIFAR100 = {
    "reference": "start",
    "regularizer_weight": 42,
    "smoothing": 0.5,
    "gate_threshold": 0.55,
    "gate_offset": 1,
}
CASES = {
    "law": ("law", {}, naive.law),
    "law-cifar100": ("law", CIFAR100, naive.law_cifar100),
    "law-paper": ("law-paper", {}, naive.law_paper),
    "law-paper-clean-gate": (
        "law-paper",
        {"gate_reference": "clean"},
        partial(naive.law_paper, clean_gate=True),
    ),
    "fgsm-rs": ("fgsm-rs", {}, naive.fgsm_rs),
    "fgsm-rs-ema": ("fgsm-rs", {"averaging": "ema"}, naive.fgsm_rs),
    "fgsm-rs-se-ema": ("fgsm-rs", {"averaging": "se-ema", "ema_decay": 0.3}, naive.fgsm_rs),
    "pgd": ("pgd", {}, naive.pgd),
    "pgd-eval": ("pgd", {"attack_mode": "eval"}, partial(naive.pgd, train_mode=False)),
}


def test_every_method_has_a_transcription():
    assert {name for name, _, _ in CASES.values()} == METHODS.keys()
    assert CIFAR100.items() <= METHODS["law"].presets["cifar100"].items()


@pytest.mark.parametrize("case", CASES)
def test_update_equals_the_definition(case):
    name, options, definition = CASES[case]
    ours = tiny_resnet().double()
    with torch.no_grad():
        # With no class favoured, the attack can change a prediction.
        ours.linear.weight -= ours.linear.weight.mean(1, keepdim=True)
        ours.linear.bias.zero_()
    theirs = copy.deepcopy(ours)
    step, optimizer = fat.make_step(ours, sgd(ours, lr=0.02), name, seed=5, **options), sgd(theirs, lr=0.02)
    average = naive.Average(theirs, options.get("averaging") != "ema", options.get("ema_decay", 0.999))
    draw, gates = kernels.bernoulli_init if "law" in name else kernels.uniform_init, set()
    for number in range(8):
        x, y = batch(12, torch.float64)
        # Right answers on faint images open the gate. With no right answers it is shut, or only just open.
        x = x * (0.1 if number % 2 else torch.rand(12, 3, 1, 1))
        logits = copy.deepcopy(theirs)(x)
        y = logits.argmin(1) if number == 3 else logits.argmax(1)
        zeros = torch.zeros_like(x, memory_format=torch.channels_last)
        loss, gate = definition(theirs, x, y, draw(zeros, 1.0, kernels.make_key(5, number), 1, box=False))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if gate:
            average.update(theirs)
        gates.add(gate)
        assert float(step(x, y)["loss"]) == pytest.approx(loss.item(), abs=1e-9)
    assert_same_state(ours.state_dict(), theirs.state_dict(), 1e-9)
    if step.method.averaging != "none":
        floats = {
            key: value for key, value in step.averaged_state_dict().items() if value.is_floating_point()
        }
        assert_same_state(floats, {key: average.state[key] for key in floats}, 1e-9)
        assert int(step.average_updates) == average.updates > 0
        assert gates == ({True, False} if "law" in name else {True})


@pytest.mark.parametrize(
    "name, adversarial, reference, is_open",
    [
        ("law", 40, 50, True),
        ("law", 42, 50, False),
        ("law", 0, 0, False),
        ("law-paper", 3, 4, True),
        ("law-paper", 4, 5, False),
    ],
)
def test_the_gate_opens_while_the_attack_is_strong(name, adversarial, reference, is_open):
    assert bool(create_method(name).gate(torch.tensor(adversarial), torch.tensor(reference))) is is_open


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    "norm, order, eps", [("linf", torch.inf, 0.1), ("l2", 2, 0.5), ("linf", torch.inf, 0.0)]
)
def test_the_network_sees_only_allowed_images_and_the_stated_passes(name, norm, order, eps):
    model, seen = tiny_resnet(), []
    step = fat.make_step(model, sgd(model), name, norm=norm, eps=eps, precision="fp32")
    x, y = batch()
    step(x, y)
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    assert step(x, y)["loss"].isfinite()
    assert len(seen) == step.method.passes()[0]
    distances = torch.stack([(images - x).flatten(1).norm(order, 1) for images in seen])
    assert 0.8 * eps <= distances.max() <= eps + 1e-6
    assert all(images.min() >= 0 and images.max() <= 1 for images in seen)


def test_l2_has_its_own_default_eps_and_options_are_checked():
    assert create_method("pgd", norm="l2").eps == 0.5
    assert dataclasses.replace(create_method("law"), eps=4 / 255) == create_method("law", eps="4/255")
    for options, cause in [
        ({"eps": 8}, "8/255"),
        ({"epz": 1}, "Did you mean eps"),
        ({"steps": 0}, "at least 1"),
    ]:
        with pytest.raises(fat.InputError, match=cause):
            create_method("pgd", **options)
