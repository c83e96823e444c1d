"""Each method's options, recipe and presets against its source's figures, and the manual's commands."""

import re
import shlex
from pathlib import Path

import pytest
from typer import Typer
from typer.testing import CliRunner

from fastcore_at.cli.train import command
from fastcore_at.methods import METHODS, Clock, create_method
from fastcore_at.training.request import read_request
from fastcore_at.training.schedule import rates_at
from fastcore_at.training.settings import resolve
from tests.methods.cases import LAW_CIFAR100

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "methods.md").read_text()

COMMON = {
    "eps": 8 / 255,
    "batch_size": 128,
    "optimizer": "sgd",
    "momentum": 0.9,
    "nesterov": False,
    "weight_decay": 5e-4,
    "clip_norm": 0,
    "pad": 4,
    "fill": 0,
    "flip": True,
    "cutout": 0,
    "auto_augment": False,
    "mean": (),
    "std": (),
}
STANDARDIZED = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}


def multistep(epochs=110, drops=(100, 105), **more):
    """`drops` are the numbers of epochs that come before each."""
    milestones = tuple(drop / epochs for drop in drops)
    return {"schedule": "multistep", "epochs": epochs, "lr": 0.1, "milestones": milestones, **more}


def cyclic(epochs=30, lr=0.2, peak_at=0.5, **more):
    return {
        "schedule": "cyclic",
        "epochs": epochs,
        "lr": lr,
        "peak_at": peak_at,
        "cycle_momentum": True,
    } | more


def benchmark(**more):
    return {"schedule": "onecycle", "epochs": 100, "lr": 0.1, "peak_at": 0.3, "ema_decay": 0.9995} | more


def las(eps, steps, step, every, alpha, beta, momentum, smoothing):
    ranges = {"eps_range": eps, "steps_range": steps, "step_range": step, "strategy_every": every}
    weights = {"robust_weight": alpha, "clean_weight": beta}
    return ranges | weights | {"strategy_momentum": momentum, "smoothing": smoothing}


LAS_AT = las((3, 15), (3, 14), (1, 5), 20, 4, 2, 0, 0.3) | {"strategy_lr_follows": False}
LAS_AT_KIN = ("las-at", "las-madry", "ohl", "advhp")
LAS_AT_CIFAR100 = {"steps_range": (3, 12), "strategy_momentum": 0.9, "smoothing": 0.4}
UNAUGMENTED = {"smoothing": 0.2, "pad": 0, "flip": False}

# The options that shape an update are held to their defaults by the transcriptions.
CIFAR10 = {
    "law": multistep(110, (99, 104), cutout=4, ema_decay=0.999, gate_threshold=0.82, gate_inclusive=False),
    "law-paper": multistep(cutout=4, ema_decay=0.999, gate_threshold=0.75, gate_inclusive=True),
    "pgd": multistep(),
    "fgsm": multistep(),
    "fgsm-nr": multistep(),
    "fgsm-br": multistep(),
    "fgsm-rs": cyclic(15, **STANDARDIZED),
    "n-fgsm": cyclic(**STANDARDIZED),
    "atta": multistep(38, (29, 35), batch_size=64, weight_decay=2e-4, fill=0.5, reset_every=10),
    "pgi": multistep(prior="mep", reset_every=40),
    "sdi": multistep(generator_every=20),
    "grad-align": cyclic(30, 0.3, 12 / 30, cycle_momentum=False),
    "gat": multistep(100, (71, 86), batch_size=64),
    "nuat": {"schedule": "piecewise", "epochs": 100, "batch_size": 64},
    "ckpt": cyclic(30, 0.3),
    "free": cyclic(10, 0.04, replays=8, **STANDARDIZED),
    "slat": cyclic(30, 0.2, 12 / 30, **STANDARDIZED),
    "elle": cyclic(adaptive=False),
    "aaer": cyclic(loss_gap_weight=2.5, variation_weight=1.5, **STANDARDIZED),
    "pco": multistep(reset_every=0),
    "zero-grad": benchmark(quantile=0.35),
    "rs-cs": benchmark(tolerance=0.03),
    "mep-cs": benchmark(tolerance=0.03, reset_every=40),
    "uap": benchmark(),
    "cuap": benchmark(),
    "fuap": benchmark(slots=50),
    "liet": benchmark(refresh_every=20),
    "standard": multistep(),
    "trades": multistep(76, (75,), weight_decay=2e-4),
    "mart": multistep(120, (75, 90, 100), lr=0.01, weight_decay=3.5e-3),
    "awp": multistep(200, (100, 150)),
    "trades-awp": multistep(200, (100, 150), perturb_from=10 / 200),
    "friendly": {"epochs": 120, "weight_decay": 2e-4, "delay_rises": (50 / 120, 90 / 120)},
    "cat": multistep(300, (), lr=1e-4, optimizer="adamw", weight_decay=0, batch_size=200)
    | {"first_lesson": 0, "last_lesson": 7, "patience": 10, "pass_mark": 90},
    "dart": multistep(120, (60, 100), lr=0.01, lr_decay=1e-4, pad=6),
    "las-at": multistep(**LAS_AT),
    "las-trades": multistep(100, (75, 90), kl_range=(5, 9)) | las((5, 9), (7, 14), (2, 4), 1, 8, 4, 0.9, 0),
    "las-awp": multistep(200, (100, 150)) | las((7, 15), (8, 16), (2, 5), 1, 1, 1, 0, 0),
    "las-madry": multistep(200, (100, 150), **LAS_AT),
    "ohl": multistep(110, (105,), strategy_every=20),
    "advhp": multistep(110, (105,), strategy_every=20),
    "las-uniform": multistep(smoothing=0.3),
    "pgd-smoothed": multistep(smoothing=0.3),
}
CHANGES = {
    "cifar10": {},
    "cifar100": {
        "law": LAW_CIFAR100 | cyclic(100, 0.2, 0.2),
        "pgi": {"reset_every": 10},
        "aaer": {"loss_gap_weight": 3.5},
        "zero-grad": {"quantile": 0.45},
        "fuap": {"slots": 200},
        "liet": {"smoothing": 0.8, "regularizer_weight": 200},
        **dict.fromkeys(LAS_AT_KIN, LAS_AT_CIFAR100),
        "las-trades": las((5, 10), (7, 14), (2, 4), 1, 8, 2, 0.9, 0),
        "las-awp": las((7, 15), (8, 15), (2, 5), 10, 4, 2, 0.9, 0),
        "las-uniform": {"steps_range": (3, 12), "smoothing": 0.4},
        "pgd-smoothed": {"smoothing": 0.4},
    },
    "tiny-imagenet": {
        "law": LAW_CIFAR100
        | {"regularizer_weight": 38, "smoothing": 0.7, "ema_decay": 0.999}
        | {"cutout": 6, "pad": 0, "flip": False, "clip_norm": 10},
        "law-paper": {"cutout": 8},
        "pgi": {"reset_every": 10},
        "fuap": {"slots": 200},
        "dart": {"pad": 12},
        **dict.fromkeys(LAS_AT_KIN, UNAUGMENTED | {"strategy_every": 1, "strategy_lr_follows": True}),
        "las-trades": las((5, 10), (7, 14), (2, 4), 1, 8, 2, 0, 0) | {"epochs": 110},
        "las-awp": las((7, 15), (8, 15), (2, 5), 10, 8, 2, 0, 0),
        "las-uniform": UNAUGMENTED,
        "pgd-smoothed": UNAUGMENTED,
    },
}


def resolved(name, preset="cifar10", **given):
    side = 64 if preset == "tiny-imagenet" else 32
    return resolve(METHODS[name], given, preset, (3, side, side))


@pytest.mark.parametrize("preset", CHANGES)
@pytest.mark.parametrize("name", METHODS)
def test_defaults_are_the_sources(name, preset):
    settings, method = resolved(name, preset)
    expected = create_method(name).options() | COMMON | CIFAR10[name] | CHANGES[preset].get(name, {})
    if preset != "cifar10":
        expected |= {"mean": (), "std": ()}
    found = vars(settings) | method.options()
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    "name, epoch, rate, momentum",
    [
        ("nuat", 20, 0.05, 0.85),
        ("nuat", 40, 0.1, 0.8),
        ("nuat", 60, 0.06, 0.85),
        ("nuat", 85, 0.02, 0.9),
        ("nuat", 86, 0.002, 0.9),
        ("nuat", 91, 0.0002, 0.9),
        ("dart", 50, 0.001 / 1.005, 0.9),
        ("friendly", 49, 0.1, 0.9),
        ("friendly", 50, 0.01, 0.9),
        ("friendly", 91, 0.001, 0.9),
        ("friendly", 92, 0.0005, 0.9),
        ("uap", 0, 0.004, 0.95),
        ("uap", 29, 0.1, 0.85),
        ("uap", 99, 4e-7, 0.95),
    ],
)
def test_the_unusual_schedules(name, epoch, rate, momentum):
    assert rates_at(resolved(name)[0], epoch, 100) == pytest.approx((rate, momentum))


@pytest.mark.parametrize("name, epochs", [("atta", [0, 9, 19, 29, 39]), ("pgi", [0, 40]), ("pco", [0])])
def test_stored_starts_are_reset_in_these_epochs(name, epochs):
    method = create_method(name)
    assert [epoch for epoch in range(45) if method.program(Clock(epoch, 1)) == "reset"] == epochs


@pytest.mark.parametrize("levels, weight", [(8, 1000), (9, 5000), (20, 5000), (21, 10000)])
def test_elles_weight_follows_eps(levels, weight):
    assert create_method("elle", eps=f"{levels}/255").linearity_weight == weight


@pytest.mark.parametrize("preset", CHANGES)
@pytest.mark.parametrize("name", ["las-at", "las-trades", "las-awp"])
def test_the_paper_preset_wins_over_the_codes_and_gives_way_to_the_user(name, preset):
    settings, method = resolved(name, preset, las_preset="paper", clean_weight=8)
    assert las((3, 15), (3, 15), (1, 6), 40, 2, 8, 0.9, 0).items() <= method.options().items()
    assert settings.weight_decay == (2e-4 if name == "las-trades" else 5e-4)
    assert method == create_method(name, las_preset="paper", clean_weight=8)


@pytest.mark.parametrize("name, weights", [("ohl", (0, 0, 1)), ("advhp", (1, 0, 0))])
def test_the_paper_preset_leaves_a_baselines_reward_alone(name, weights):
    method = resolved(name, las_preset="paper")[1]
    assert (method.strength_weight, method.robust_weight, method.clean_weight) == weights


@pytest.mark.parametrize("optimizer, rates", [("adamw", (1e-4, 0)), ("sgd", (0.1, 5e-4))])
def test_a_recipes_rates_go_with_its_optimiser(optimizer, rates):
    settings = resolved("cat", optimizer=optimizer)[0]
    assert (settings.lr, settings.weight_decay) == rates


def test_a_presets_gate_does_not_stop_another_average():
    assert resolved("law", "cifar100", averaging="none")[1].averaging == "none"


@pytest.mark.parametrize("line", re.findall(r"`fastcore-at train (--[^`]+)`", MANUAL))
def test_each_command_of_the_manual_resolves(line, monkeypatch):
    given, app = {}, Typer()
    monkeypatch.setattr("fastcore_at.training.train", given.update)
    app.command()(command)
    assert CliRunner().invoke(app, shlex.split(line)).exit_code == 0
    request = read_request(given, None)
    settings, method = resolve(request.method, request.given, "cifar10", (3, 32, 32))
    assert request.given.items() <= (vars(settings) | method.options()).items()


def test_every_method_has_its_paper_in_the_citations():
    text = (DOCS / "citations.md").read_text().partition("## Attacks")[0]
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", text, re.MULTILINE)
    cited = {name.strip("`"): paper for names, paper in rows for name in names.split(", ")}
    assert cited == {name: cls.paper for name, cls in METHODS.items()}


def test_the_manual_lists_every_method_with_its_passes():
    rows = re.findall(r"^\| `([\w-]+)` \|[^|]+\| (\d+), (\d+), (\d+) \|", MANUAL, re.MULTILINE)
    listed = {name: tuple(map(int, passes)) for name, *passes in rows}
    assert listed == {name: cls().passes() for name, cls in METHODS.items()}
