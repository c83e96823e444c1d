"""What each method trains the network on, what it costs, and that its numbers stay finite."""

import dataclasses
from typing import NamedTuple

import pytest
import torch

import fastcore_at as fat
from fastcore_at.methods import METHODS, Las, create_method
from tests.methods.support import SHAPE, images, undecided_resnet
from tests.support.tiny import quick, sgd

SIZE = 8


class Bound(NamedTuple):
    """Over every image that the weights' gradient passes through."""

    radius: float
    """In eps."""
    boxed: bool
    passes: tuple[int, int, int]
    has_l2: bool = True


BOUNDS = {
    "law": Bound(1, True, (3, 1, 2)),
    "law-paper": Bound(1, True, (2, 1, 2)),
    "pgd": Bound(1, True, (11, 10, 1)),
    "fgsm": Bound(1, True, (2, 1, 1)),
    "fgsm-nr": Bound(1, True, (2, 1, 1)),
    "fgsm-br": Bound(1, True, (2, 1, 1)),
    "fgsm-rs": Bound(1, True, (2, 1, 1)),
    "n-fgsm": Bound(3, True, (2, 1, 1)),
    "atta": Bound(1, True, (2, 1, 1), has_l2=False),
    "pgi": Bound(1, False, (2, 1, 2), has_l2=False),
    "sdi": Bound(1, False, (3, 2, 1), has_l2=False),
    # Its double backward is counted as two weight-gradient passes.
    "grad-align": Bound(1, False, (3, 2, 3)),
    "gat": Bound(1, True, (3, 1, 2)),
    "nuat": Bound(1, True, (3, 1, 2)),
    "ckpt": Bound(1, True, (4, 1, 1)),
    "free": Bound(1, False, (8, 0, 8)),
    "slat": Bound(0.9, True, (2, 1, 1), has_l2=False),
    "elle": Bound(1, False, (5, 1, 4)),
    "aaer": Bound(1, True, (2, 1, 1)),
    "pco": Bound(1.5, False, (3, 1, 3), has_l2=False),
    "zero-grad": Bound(1, True, (2, 1, 1)),
    "rs-cs": Bound(2, True, (2, 1, 2)),
    "mep-cs": Bound(1, True, (3, 1, 2), has_l2=False),
    "uap": Bound(1, True, (2, 1, 2), has_l2=False),
    "cuap": Bound(1, True, (2, 1, 2), has_l2=False),
    "fuap": Bound(1, True, (3, 1, 2), has_l2=False),
    "liet": Bound(1, True, (2, 1, 2), has_l2=False),
    "standard": Bound(0, True, (1, 0, 1)),
    "trades": Bound(1, True, (13, 10, 2)),
    "mart": Bound(1, True, (12, 10, 2)),
    "awp": Bound(1, True, (12, 10, 2)),
    "trades-awp": Bound(1, True, (15, 10, 4)),
    "friendly": Bound(1, True, (11, 10, 1)),
    "cat": Bound(1, True, (5, 4, 1)),
    "dart": Bound(1, True, (11, 10, 1)),
    **{
        name: Bound(15 / 8, True, (10, 9, 1))
        for name in ("las-at", "las-madry", "ohl", "advhp", "las-uniform")
    },
    "las-trades": Bound(9 / 8, True, (14, 11, 2)),
    "las-awp": Bound(1, True, (14, 12, 2)),
    "pgd-smoothed": Bound(1, True, (11, 10, 1)),
}


def at_the_limit(name):
    """Options that take the longest attacks to the bound, with as many steps as the usual mean."""
    if name == "cat":
        return {"first_lesson": 4}
    if not issubclass(METHODS[name], Las):
        return {}
    usual = create_method(name)
    ends = {"eps": usual.eps_range[1], "step": usual.step_range[1], "steps": usual.mean_steps()}
    small = {key: value for key, value in quick(name).items() if key in ("strategy_model", "strategy_every")}
    return {f"{head}_range": (end, end) for head, end in ends.items()} | small


def step_for(model, name, precision="fp32", **options):
    extent = {"samples": SIZE, "epochs": 5, "batches_per_epoch": 2}
    return fat.make_step(model, sgd(model, lr=1e-3), name, precision=precision, **extent, **options)


def watch(step, monkeypatch):
    """Two lists that fill with batches: all that the network sees, and those that the loss depends on."""
    calls, seen, trained, loss = [], [], [], type(step.method).loss

    def watched(method, network, batch):
        with step.model.register_forward_hook(lambda _, args, logits: calls.append((args[0], logits))):
            outcome = loss(method, network, batch)
        while calls:
            x, logits = calls.pop()
            seen.extend(x.detach().split(SIZE))
            if logits.requires_grad:
                (slope,) = torch.autograd.grad(outcome.loss, logits, retain_graph=True, allow_unused=True)
                trained.extend(x.detach().split(SIZE) if slope is not None else ())
        return outcome

    monkeypatch.setattr(type(step.method), "loss", watched)
    return seen, trained


def test_the_table_covers_every_method_and_norm():
    offered = {name: "norm" in cls.option_types() for name, cls in METHODS.items()}
    assert offered == {name: bound.has_l2 for name, bound in BOUNDS.items()}


@pytest.mark.parametrize(
    "name, options, bound",
    [
        *(pytest.param(name, {}, bound, id=name) for name, bound in BOUNDS.items()),
        *(pytest.param(name, {"norm": "l2"}, b, id=f"{name}-l2") for name, b in BOUNDS.items() if b.has_l2),
        pytest.param("liet", {"eps": 0.05}, BOUNDS["liet"]._replace(radius=3), id="liet-wide"),
    ],
)
def test_training_images_keep_their_bounds_in_the_stated_passes(name, options, bound, monkeypatch):
    step = step_for(undecided_resnet(), name, fuse=False, **options, **at_the_limit(name))
    seen, trained = watch(step, monkeypatch)
    order, distances, inside = 2 if "norm" in options else torch.inf, [], []
    for _ in range(2):
        seen.clear()
        trained.clear()
        x = images(SIZE)
        step(x, torch.arange(SIZE) % 4, torch.arange(SIZE))
        distances += [(batch - x).flatten(1).norm(order, 1).max() / step.method.eps for batch in trained]
        inside += [bool(batch.min() >= 0 and batch.max() <= 1) for batch in trained]
    # In L2 the noise and the step are nearly at right angles, so their lengths do not add.
    # atta's steps are short, and pco's blend leans on its start.
    share = 0.5 if "norm" in options or name in ("atta", "pco") else 0.85
    assert share * bound.radius <= max(distances) <= bound.radius + 1e-4
    assert all(inside) == bound.boxed
    assert step.method.passes() == bound.passes
    # The second batch has no occasional passes.
    assert len(seen) == bound.passes[0]
    assert (
        len(trained) * (2 if step.method.weight_perturbation else 1) + (name == "grad-align")
        == bound.passes[2]
    )


def trains_finitely(step, x, y):
    metrics = [value for _ in range(2) for value in step(x, y, torch.arange(SIZE)).values()]
    tensors = [*metrics, *step.model.state_dict().values(), *step.state_dict().values()]
    return all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize("name", METHODS)
def test_eps_zero_trains(name):
    model = undecided_resnet()
    before = model.conv1.weight.clone()
    assert trains_finitely(step_for(model, name, eps=0, **quick(name)), images(SIZE), torch.arange(SIZE) % 4)
    assert not torch.equal(model.conv1.weight, before)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
# At a margin of 45 the gradients' squares are at the edge of fp32. At 1000 the gradients are 0.
@pytest.mark.parametrize("margin", [45, 1000])
@pytest.mark.parametrize("name", METHODS)
def test_a_confident_two_class_network_on_grey_images_stays_finite(name, margin, precision):
    model = undecided_resnet(classes=2, channels=1)
    with torch.no_grad():
        model.linear.bias[0] = margin
    # Their default smoothing leaves two classes no true one.
    options = {"smoothing": 0.2} if name in ("sdi", "liet") else quick(name)
    if "strategy_model" in options:
        options["strategy_model"] = "resnet8"
    x, y = images(SIZE, (1, *SHAPE[1:])), torch.zeros(SIZE, dtype=torch.int64)
    assert trains_finitely(step_for(model, name, precision, **options), x, y)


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


@pytest.mark.parametrize(
    "name, option, value",
    [
        ("fgsm-br", "ema_decay", 0.99),
        ("fgsm-br", "gate_threshold", 0.6),
        ("uap", "gate_inclusive", False),
        ("fgsm-br", "reference", "start"),
        ("fgsm-br", "regularizer_weight", 1),
        ("fgsm", "init_scale", 0.5),
        ("pco", "prior_momentum", 0.5),
        ("free", "gate_offset", 1),
        ("ckpt", "mix", "mixup"),
        ("pgd", "perturb_from", 0.1),
        ("standard", "step_scale", 0.5),
        ("trades", "init", "zero"),
        ("cat", "first_lesson", 8),
        ("cat", "pass_mark", 100),
        ("las-at", "steps", 5),
        ("las-at", "eps_range", "15,3"),
        ("las-at", "step_range", "2"),
        ("las-at", "steps_range", "0,3"),
        ("las-at", "ahead_attack", "fgsm"),
        ("las-trades", "kl_weight", 1),
        ("las-uniform", "strategy_lr", 0.1),
        ("advhp", "robust_weight", 1),
    ],
)
def test_an_option_that_would_not_work_is_refused(name, option, value):
    with pytest.raises(fat.InputError, match=option):
        create_method(name, **{option: value})
