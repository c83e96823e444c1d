"""make_step in a user's own loop. Steps are captured, so that anything stale shows."""

import copy
import dataclasses
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

import fastcore_at as fat
from fastcore_at.methods import METHODS, Method, Outcome
from tests.support.tiny import assert_same_state, batch, quick, sgd, tiny_resnet

pytestmark = pytest.mark.usefixtures("graphs")


def plain_step(model, optimizer, x, y, eps=8 / 255, clip_norm=None):
    point = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(point), y), point)
    optimizer.zero_grad()
    F.cross_entropy(model((x + eps * gradient.sign()).clamp(0, 1)), y).backward()
    if clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()


def race(make_optimizer=sgd, between=lambda model, optimizer: None, model=None, **options):
    ours = (model or tiny_resnet()).double()
    theirs = copy.deepcopy(ours)
    our_optimizer, their_optimizer = make_optimizer(ours), make_optimizer(theirs)
    step = fat.make_step(ours, our_optimizer, "fgsm-rs", init="zero", **options)
    for number, size in enumerate((8, 8, 8, 5, 8)):
        x, y = batch(size, torch.float64)
        step(x, y)
        plain_step(theirs, their_optimizer, x, y, clip_norm=options.get("clip_norm"))
        if number == 1:
            for pair in ((ours, our_optimizer), (theirs, their_optimizer)):
                torch.manual_seed(7)
                between(*pair)
    assert step.captured
    assert_same_state(ours.state_dict(), theirs.state_dict(), 1e-9)


def two_groups(model):
    groups = [[p for p in model.parameters() if (p.ndim > 1) == matrices] for matrices in (True, False)]
    return torch.optim.SGD(
        [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "lr": 0.3}], 0.1, 0.9
    )


OPTIMIZERS = {
    "sgd": sgd,
    "no momentum": lambda model: sgd(model, momentum=0),
    "nesterov": lambda model: sgd(model, nesterov=True),
    "dampening": lambda model: sgd(model, dampening=0.5),
    "groups": two_groups,
    "head only": lambda model: sgd(model.linear),
    "adagrad": lambda model: torch.optim.Adagrad([{"params": model.linear.parameters()}], eps=1e-4),
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser_takes_its_own_steps(name):
    race(OPTIMIZERS[name])


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_clipping_equals_pytorchs(name):
    race(OPTIMIZERS[name], clip_norm=0.1)


def reload_optimizer(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["momentum_buffer"] *= 3
    optimizer.load_state_dict(saved)


def swap_head(model, optimizer):
    group = optimizer.param_groups[0]
    group["params"] = group["params"][:-2]
    model.linear = nn.Linear(8, 6).double()
    optimizer.add_param_group({"params": model.linear.parameters(), "lr": 0.5})


CHANGES = {
    "rates": lambda model, optimizer: optimizer.param_groups[0].update(
        lr=0.01, momentum=0.5, weight_decay=0.1
    ),
    "in place": lambda model, _: model.conv1.weight.data.mul_(2),
    "new data": lambda model, _: setattr(model.conv1.weight, "data", model.conv1.weight.data * 2),
    "new buffer": lambda model, _: setattr(model.bn1, "running_mean", model.bn1.running_mean + 1),
    "new counter": lambda model, _: setattr(model.bn1, "num_batches_tracked", torch.tensor(50)),
    "state dict": lambda model, _: model.load_state_dict(tiny_resnet().state_dict()),
    "eval mode": lambda model, _: model.layer1.eval(),
    "frozen": lambda model, _: model.layer1.requires_grad_(False),
    "layer setting": lambda model, _: setattr(model.bn1, "momentum", 0.5),
    "hook": lambda model, _: model.bn1.register_forward_hook(lambda module, args, out: out * 2),
    "tuple setting": lambda model, _: setattr(model.conv1, "stride", (2, 2)),
    "gradient hook": lambda model, _: model.conv1.weight.register_hook(lambda gradient: gradient * 2),
    "memory format": lambda model, _: model.to(memory_format=torch.channels_last),
    "optimiser state": reload_optimizer,
    "cleared state": lambda _, optimizer: optimizer.state.clear(),
    "new head": swap_head,
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_goes_stale(change):
    race(between=CHANGES[change])


def test_the_attributes_of_an_accelerated_model_do_not_go_stale():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self.options["gain"]

    model = Scaled(tiny_resnet())
    model.options = {"gain": 1.0}
    race(between=lambda model, _: model.options.update(gain=2.0), model=fat.accelerate(model))


def test_a_new_head_brings_its_classes():
    model, (x, y) = tiny_resnet().double(), batch(8, torch.float64)
    step = fat.make_step(model, optimizer := sgd(model))
    step(x, y)
    swap_head(model, optimizer)
    assert step(x, y.fill_(5))["loss"].isfinite()


def test_another_optimiser_is_outside_the_callers_autocast_and_has_no_spare_momentum():
    model, seen = tiny_resnet(), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu"):
        (step := fat.make_step(model, optimizer, "fgsm"))(*batch())
    assert seen == [False] and len(step._update.mutated()) == 2


SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=6),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.2, step_size_up=2),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)], [2]
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_two_models_in_turn_follow_a_stock_scheduler_and_a_changing_eps(name):
    models = [tiny_resnet().double() for _ in range(2)]
    models += copy.deepcopy(models)
    optimizers = list(map(two_groups, models))
    schedulers, kept = list(map(SCHEDULERS[name], optimizers)), []
    steps = [fat.make_step(models[n], optimizers[n], "fgsm") for n in range(2)]
    for eps in (0.03, 0.03, 0.01, 0.03):
        for number, step in enumerate(steps):
            x, y = batch(6, torch.float64)
            step.method = dataclasses.replace(step.method, eps=eps)
            kept.append((loss := step(x, y)["loss"], float(loss)))
            plain_step(models[number + 2], optimizers[number + 2], x, y, eps)
        for scheduler in schedulers:
            scheduler.step()
    for ours, theirs in zip(models[:2], models[2:], strict=True):
        assert_same_state(ours.state_dict(), theirs.state_dict(), 1e-9)
    assert all(loss == value for loss, value in kept)


class Awkward(nn.Module):
    """It uses view(), which channels-last breaks, and has a layer that never runs and one that is tied."""

    def __init__(self):
        super().__init__()
        self.conv, self.unused, self.head = nn.Conv2d(3, 2, 3), nn.Linear(3, 3), nn.Linear(72, 4)
        self.twin = self.head

    def forward(self, x):
        return self.twin(self.conv(x).tanh().view(len(x), -1))


def test_an_awkward_model_trains_as_in_pytorch():
    race(model=Awkward())


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_a_model_that_needs_contiguous_images(method):
    model, options = Awkward(), {"sites": "conv"} if method == "slat" else quick(method)
    step = fat.make_step(model, sgd(model), method, samples=8, epochs=3, capture=False, **options)
    assert all(step(*batch(), torch.arange(8))["loss"].isfinite() for _ in range(2))


def test_a_scheduler_drives_the_rate_without_a_new_capture(graphs):
    model = tiny_resnet()
    optimizer = sgd(model)
    step, scheduler = fat.make_step(model, optimizer), torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.0)
    first = step(*batch())
    kept = float(first["loss"])
    with warnings.catch_warnings(action="error"):
        scheduler.step()
    before = model.conv1.weight.clone()
    with torch.no_grad(), torch.autocast("cpu"):
        assert float(step(*batch())["loss"]) != kept == float(first["loss"])
    assert torch.equal(model.conv1.weight, before)
    assert graphs.recorded == 1


def test_fp16_backs_off_from_overflow_and_then_tracks_fp32():
    model = tiny_resnet()
    half, x_and_y = copy.deepcopy(model), batch(32)
    step = fat.make_step(half, sgd(half), "fgsm-rs", precision="fp16", eps=0)
    step.state_dict()["loss_scale"].fill_(2.0**24)
    start, skipped = model.linear.weight.detach().clone(), 0
    while torch.equal(half.linear.weight, start) and skipped < 20:
        step(*x_and_y)
        skipped += 1
    assert 1 < skipped < 20
    assert float(step.state_dict()["loss_scale"]) == 2.0 ** (25 - skipped)
    fat.make_step(model, sgd(model), "fgsm-rs", precision="fp32", eps=0)(*x_and_y)
    torch.testing.assert_close(half.linear.weight - start, model.linear.weight - start, rtol=0, atol=2e-4)


class Remembering(Method):
    """Carries its perturbation between batches, and forgets it in a second program."""

    def create_state(self, task):
        return {"delta": task.zeros(*task.shape)}

    def program(self, clock):
        return "forget" if clock.batch % 3 == 2 else "main"

    def loss(self, network, batch):
        delta = batch.state["delta"]
        if batch.program == "forget":
            delta.zero_()
        start = (batch.x + delta).clamp(0, 1)
        point = self.step(
            start, network.gradient(lambda out: batch.cross_entropy(out.logits), start)[0], batch.x
        )
        carried = delta.abs().max()
        delta.copy_((point - batch.x).mean(0))
        logits = network(point).logits
        return Outcome(self.cross_entropy(logits, batch), logits, metrics={"carried": carried})


def test_a_users_method_gets_state_programs_and_checkpoints(graphs):
    def fresh():
        model = tiny_resnet()
        optimizer = sgd(model)
        return model, optimizer, fat.make_step(model, optimizer, Remembering, averaging="se-ema")

    first, second, batches, file = fresh(), fresh(), [batch() for _ in range(6)], io.BytesIO()
    assert [bool(first[2](*each)["carried"]) for each in batches[:4]] == [False, True, False, True]
    assert graphs.recorded == 2
    torch.save([part.state_dict() for part in first], file)
    for part, saved in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(saved)
    for each in batches[4:]:
        first[2](*each), second[2](*each)
    assert_same_state(
        first[0].state_dict() | first[2].state_dict(), second[0].state_dict() | second[2].state_dict()
    )


def test_features_can_name_a_module():
    model = nn.Sequential(nn.Conv2d(3, 5, 8), nn.Conv2d(5, 4, 1), nn.Flatten())
    with pytest.raises(fat.InputError, match="features=NAME"):
        fat.make_step(model, sgd(model))(*batch())
    assert fat.make_step(model, sgd(model), features="0")(*batch())["regularizer"] > 0


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda x, y: (x * 255, y), r"\[0, 1\]"),
        (lambda x, y: (x - 0.5, y), "Normalise inside"),
        (lambda x, y: (x * torch.nan, y), r"\[0, 1\]"),
        (lambda x, y: (x.byte(), y), "Divide"),
        (lambda x, y: (x, y + 4), "classes 0 to 3"),
        (lambda x, y: (x, y[:3]), "8 integer labels"),
        (lambda x, y: (x[:0], y[:0]), "at least one"),
        (lambda x, y: (x[:, :1], y), "cannot take images"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(spoil, cause):
    model = tiny_resnet()
    step = fat.make_step(model, sgd(model))
    step(*batch())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(fat.InputError, match=cause):
        step(*spoil(*batch()))
    assert_same_state(model.state_dict(), before)


def test_a_method_says_what_it_needs_to_know():
    model, (x, y) = tiny_resnet(), batch()
    for method, options, index, cause in [
        ("pgi", {}, None, "samples= to make_step"),
        ("pgi", {"samples": 8}, None, r"step\(x, y, index\)"),
        ("pgi", {"samples": 8}, torch.arange(1, 9), "Indices span"),
        ("nuat", {"batches_per_epoch": 5}, None, "epochs= to make_step"),
    ]:
        with pytest.raises(fat.InputError, match=cause):
            fat.make_step(model, sgd(model), method, **options)(x, y, index)


def test_the_cache_of_graphs_is_bounded():
    model = tiny_resnet()
    step = fat.make_step(model, sgd(model), "fgsm", precision="fp32")
    for size in range(2, 17):
        step(*batch(size))
    assert step.captured and len(step._replays) <= 12 < step.steps


def test_a_bad_setup_is_refused():
    model = tiny_resnet()
    with pytest.raises(fat.InputError, match="not the model's"):
        fat.make_step(model, sgd(tiny_resnet()))
    with pytest.raises(fat.InputError, match="no larger than the others"):
        fat.make_step(model, sgd(model), smoothing=0.75)(*batch())
    with pytest.raises(fat.InputError, match="Use make_loss"):
        fat.make_step(model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(fat.InputError, match="DataParallel is not"):
        fat.make_step(nn.DataParallel(model), sgd(model))
    with pytest.raises(fat.InputError, match="float32"):
        fat.make_step(model.half(), sgd(model))
