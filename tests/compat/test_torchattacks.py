"""Our classes beside the real ones."""

import inspect

import pytest
import torch
from torch import nn

from fastcore_at import InputError
from fastcore_at.attacks import apgd
from fastcore_at.compat import torchattacks as ours
from fastcore_at.compat.torchattacks import auto
from tests.compat.support import MEAN, STD, assert_same, modes, normalize, on_copies, problem
from tests.evaluation.support import LinearTask, Wrapped

FIXED_STEP = {
    "FGSM": {},
    "FFGSM": {},
    "RFGSM": {"steps": 3},
    "PGD": {"steps": 5},
    "PGDL2": {"steps": 4, "eps": 0.5},
    "TPGD": {"steps": 5},
}
SETUPS = {
    "label": lambda attack: attack.set_mode_targeted_by_label(),
    "function": lambda attack: attack.set_mode_targeted_by_function(lambda x, y: (y + 2) % 5),
    "random": lambda attack: attack.set_mode_targeted_random(),
    "least-likely": lambda attack: attack.set_mode_targeted_least_likely(2),
    "default-again": lambda attack: (attack.set_mode_targeted_random(), attack.set_mode_default()),
    "training": lambda attack: attack.set_model_training_mode(True),
    "batch-norm": lambda attack: attack.set_model_training_mode(True, True),
    "dropout": lambda attack: attack.set_model_training_mode(True, False, True),
    "attributes": lambda attack: vars(attack).update(eps=0.01, steps=2, random_start=False),
}


def compare(theirs, name, model, x, y, setup=lambda attack: None, **options):
    def call(package):
        def attack(own):
            setup(made := getattr(package, name)(own, **FIXED_STEP[name], **options))
            found = made(x, y)
            assert all(weight.grad is None for weight in own.parameters())
            return found

        return attack

    found, expected = on_copies(model, call(ours), call(theirs))
    assert_same(found, expected, 1e-6)
    assert (found - x).abs().max() > 1e-3
    assert (found.stride(), found.requires_grad) == (x.stride(), False)


def defaults(function):
    return [(name, each.default) for name, each in inspect.signature(function).parameters.items()]


@pytest.mark.parametrize("name", ours.__all__)
def test_signatures_are_the_originals(theirs, name):
    original = theirs.attack.Attack if name == "Attack" else getattr(theirs, name)
    assert defaults(getattr(ours, name)) == defaults(original)
    for setter in (each for each in dir(original) if each.startswith("set_")):
        found = getattr(getattr(ours, name), setter)
        wanted = getattr(original, setter).__closure__[0].cell_contents
        assert defaults(found) == defaults(wanted)


@pytest.mark.parametrize("name", FIXED_STEP)
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_the_same_seed_gives_the_same_images(theirs, name, training):
    model, x, y = problem()
    model.train(training)
    # The original unfreezes this.
    next(module for module in model.modules() if isinstance(module, nn.BatchNorm2d)).eval()
    compare(theirs, name, model, x, y)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("replayed", [False, True], ids=["plain", "replayed"])
def test_targets_and_modes(theirs, setup, replayed, request):
    if replayed:
        request.getfixturevalue("graphs")
    compare(theirs, "PGD", *problem(dropout=True), SETUPS[setup])


@pytest.mark.parametrize("name", ["PGD", "PGDL2", "TPGD"])
def test_normalised_inputs(theirs, name, graphs):
    def setup(attack):
        attack.set_normalization_used(MEAN, STD)
        if name == "PGD":
            attack.set_mode_targeted_least_likely()

    model, x, y = problem(normalised=True)
    compare(theirs, name, model, normalize(x), y, setup)
    assert graphs.recorded == 1


@pytest.mark.parametrize("norm, eps", [("Linf", 0.012), ("L2", 0.12)])
@pytest.mark.parametrize(
    "name, options",
    [("APGD", {}), ("APGD", {"loss": "dlr", "rho": 0.5}), ("APGDT", {"n_classes": 3})],
    ids=["ce", "dlr", "targeted"],
)
def test_apgd_fools_the_same_samples_from_the_same_start(theirs, name, options, norm, eps, monkeypatch):
    model, x, y = problem(40)
    y[:3] = (y[:3] + 1) % 5
    noise = 2 * torch.rand_like(x[:1]) - 1
    unit = noise / noise.norm(torch.inf if norm == "Linf" else 2)
    monkeypatch.setattr(apgd, "on_sphere", lambda keys, like, norm: unit.expand_as(like))
    monkeypatch.setattr(torch, "rand", lambda shape: (noise.expand(shape) + 1) / 2)
    monkeypatch.setattr(torch, "randn", noise.expand)

    def attack(package, size):
        batches = list(zip(x.split(size), y.split(size), strict=True))
        return lambda own: torch.cat([getattr(package, name)(own, norm, eps, **options)(*b) for b in batches])

    # In L2 their APGDT gives every sample the first one's step size.
    size = 1 if (name, norm) == ("APGDT", "L2") else len(x)
    found, expected = on_copies(model.train(), attack(ours, len(x)), attack(theirs, size))
    moved = (found != x).flatten(1).any(1)
    assert torch.equal(moved, (expected != x).flatten(1).any(1))
    assert 3 < moved.sum() < 34 and not moved[:3].any()
    assert (model.eval()(found).argmax(1) != y)[moved].all()


def test_autoattack_finds_the_closed_form_behind_a_normalisation(capsys, monkeypatch):
    sizes, real = [], auto.Stage

    def short(name, steps, **options):
        sizes.append(steps)
        return real(name, min(steps, 20), **options)

    monkeypatch.setattr(auto, "Stage", short)
    task = LinearTask(5, count=12)
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in (MEAN, STD))
    attack = ours.AutoAttack(Wrapped(task.model, lambda model, x: model(x * std + mean)), eps=task.eps)
    attack.set_normalization_used(MEAN, STD)
    attack.verbose, attack.n_classes = True, 5
    found = attack.inverse_normalize(attack(normalize(task.x), task.y))
    assert torch.equal(task.model(found).argmax(1) == task.y, task.robust)
    assert (found - task.x).abs().max() <= task.eps + 1e-6
    assert "after SQUARE" in capsys.readouterr().out
    assert sorted(sizes[-4:]) == [10, 10, 10, 5000]


def test_apgd_follows_its_seed_and_leaves_the_global_generator():
    model, x, y = problem()
    before = torch.get_rng_state()
    first, again, other = (ours.APGD(model, eps=0.1, seed=seed)(x, y) for seed in (3, 3, 4))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["PGD", "TPGD", "APGD"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_gradient_and_autocast_modes_do_not_matter(name, mode):
    model, x, y = problem(dtype=torch.float32)

    def inside(own):
        with mode():
            return getattr(ours, name)(own, steps=2)(x.clone(), y.clone())

    assert_same(*on_copies(model, inside, lambda own: getattr(ours, name)(own, steps=2)(x, y)), 0)


def test_pgdl2_takes_whole_steps_on_a_faint_gradient(theirs):
    model, x, y = problem()
    faint = Wrapped(model, lambda model, x: 1e-14 * model(x))
    x = 0.25 + x / 2
    found, stalled = (p.PGDL2(faint, steps=1, random_start=False)(x, y) for p in (ours, theirs))
    assert_same((found - x).flatten(1).norm(dim=1), x.new_full((8,), 0.2))
    assert (stalled - x).norm() < 0.01


def test_choosing_targets_leaves_batch_norm_in_eval_mode():
    model, x, y = problem()
    attack, before = ours.FGSM(model), [buffer.clone() for buffer in model.buffers()]
    attack.set_model_training_mode(True)
    attack.set_mode_targeted_random(quiet=True)
    attack(x, y)
    assert all(map(torch.equal, model.buffers(), before))


def test_a_subclass_gets_modes_and_normalisation():
    class Peek(ours.Attack):
        def forward(self, images, labels):
            self.seen = modes(self.model), self.get_logits(images)
            return images

    model, x, y = problem()
    attack = Peek("Peek", model.train())
    attack.set_normalization_used(MEAN, STD)
    assert_same(attack(normalize(x), y), normalize(x), 1e-6)
    assert model.training and not any(attack.seen[0])
    assert_same(attack.seen[1], model.eval()(normalize(x)), 1e-5)
    assert repr(attack).startswith("Peek(model_name=ResNet, device=cpu")


def in_training(attack):
    attack.set_model_training_mode(True)
    return attack


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m, x, y: ours.PGD(m)(normalize(x), y), r"lie in \[0, 1\]"),
        (lambda m, x, y: ours.TPGD(m)(x - 1), r"lie in \[0, 1\]"),
        (lambda m, x, y: ours.APGD(m)(x + 1, y), r"lie in \[0, 1\]"),
        (lambda m, x, y: ours.PGD(m)(x, y + 5), "classes 0 to 4"),
        (lambda m, x, y: ours.PGD(m, steps=1)(x, y[:3]), "8 integer labels"),
        (lambda m, x, y: ours.PGD(m)(x[:0], y[:0]), "at least one image"),
        (lambda m, x, y: ours.PGD(m)(x), "needs labels"),
        (lambda m, x, y: ours.PGD(m, eps=8)(x, y), "8/255"),
        (lambda m, x, y: ours.PGD(m, eps=-1)(x, y), "negative"),
        (lambda m, x, y: ours.PGD(m, eps=torch.ones(3))(x, y), "one number"),
        (lambda m, x, y: ours.PGD(m, steps=2.5)(x, y), "whole number"),
        (lambda m, x, y: ours.PGD(m.half())(x.half(), y), "too coarse"),
        (lambda m, x, y: ours.PGD(m).save([]), "not supported"),
        (lambda m, x, y: ours.TPGD(m).set_mode_targeted_random(), "no targeted mode"),
        (lambda m, x, y: ours.APGD(m).set_mode_targeted_by_label(), "no targeted mode"),
        (lambda m, x, y: ours.APGD(m, norm="L1")(x, y), "'Linf' or 'L2'"),
        (lambda m, x, y: ours.APGD(m, eot_iter=5)(x, y), "randomised"),
        (lambda m, x, y: in_training(ours.APGDT(m))(x, y), "eval mode only"),
        (lambda m, x, y: ours.AutoAttack(m, version="plus"), "Use 'standard'"),
    ],
)
def test_refusals(call, message):
    model, x, y = problem()
    with pytest.raises(InputError, match=message):
        call(model.train(), x, y)
    assert model.training


def test_a_missing_class_says_where_to_find_it():
    with pytest.raises(AttributeError, match="torchattacks itself"):
        ours.DeepFool  # noqa: B018
