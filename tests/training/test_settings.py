import dataclasses
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

from fastcore_at import InputError
from fastcore_at.methods import METHODS
from fastcore_at.training import validation
from fastcore_at.training.config_file import read_config, write_config
from fastcore_at.training.progress import Pace
from fastcore_at.training.schedule import rates_at
from fastcore_at.training.settings import PRESETS, resolve
from fastcore_at.training.splits import Splits


def resolved(method="law", preset="cifar10", side=32, **given):
    settings, options = resolve(METHODS[method], given, preset, (3, side, side))
    return settings, options, dataclasses.asdict(settings) | dataclasses.asdict(options)


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (
            ("law",),
            {"epochs": 110, "lr": 0.1, "batch_size": 128, "pad": 4, "flip": True, "cutout": 4, "mean": ()},
        ),
        (("law", "cifar100"), {"regularizer_weight": 42, "lr": 0.2, "peak_at": 0.2, "epochs": 100}),
        (
            ("law", "tiny-imagenet", 64),
            {"cutout": 6, "pad": 0, "flip": False, "clip_norm": 10, "smoothing": 0.7},
        ),
        (("law", "generic", 28), {"flip": False, "pad": 3, "cutout": 3, "eps": 8 / 255}),
        (("fgsm-rs",), {"schedule": "cyclic", "epochs": 15, "lr": 0.2, "cutout": 0}),
        (("pgd", "digits", 8), {"eps": 0.1, "flip": False, "pad": 0}),
    ],
)
def test_defaults(arguments, expected):
    values = resolved(*arguments)[2]
    assert {key: values[key] for key in expected} == expected


def test_the_user_wins_and_l2_does_not_inherit_a_linf_eps():
    assert (
        resolved(preset="cifar100", smoothing="0.1", flip="False")[2].items()
        >= {"smoothing": 0.1, "flip": False}.items()
    )
    assert resolved(preset="digits", norm="l2")[1].eps == 0.5


@pytest.mark.parametrize(
    "schedule, stock",
    [
        ("multistep", lambda sgd: lr_scheduler.MultiStepLR(sgd, [198, 208])),
        ("cyclic", lambda sgd: lr_scheduler.CyclicLR(sgd, 0, 0.3, 110)),
        ("onecycle", lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.3, 220)),
        ("cosine", lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 220)),
    ],
)
def test_schedules_equal_pytorchs(schedule, stock):
    settings, sgd = resolved(schedule=schedule, lr=0.3)[0], torch.optim.SGD([torch.zeros(1)], 0.3, 0.9)
    scheduler, group = stock(sgd), sgd.param_groups[0]
    for step in range(220):
        assert rates_at(settings, step, 220) == pytest.approx((group["lr"], group["momentum"]), abs=1e-12)
        sgd.step(), scheduler.step()
    for total in (1, 2, 3):
        assert all(0 <= rates_at(settings, step, total)[0] <= 0.3 for step in range(total))


def test_nuats_schedule_rises_falls_holds_and_drops():
    rates = [rates_at(resolved("nuat")[0], epoch, 100) for epoch in (0, 20, 40, 60, 80, 85, 86, 91)]
    assert [rate for rate, _ in rates] == pytest.approx([0, 0.05, 0.1, 0.06, 0.02, 0.02, 0.002, 0.0002])
    assert [momentum for _, momentum in rates] == pytest.approx([0.9, 0.85, 0.8, 0.85, 0.9, 0.9, 0.9, 0.9])
    assert rates_at(resolved("grad-align")[0], 12, 30) == pytest.approx((0.3, 0.9))


def test_a_presets_weight_belongs_to_its_own_regularizer():
    chosen = [resolved(preset="cifar100", regularizer=name)[1] for name in ("lipschitz", "guided", "none")]
    assert [method.regularizer_weight for method in chosen] == [42, 10, None]


def test_a_users_own_model_is_not_standardised_behind_its_back():
    assert resolved("fgsm-rs")[0].mean
    assert not resolved("fgsm-rs", model="mine:make")[0].mean


@pytest.mark.parametrize("method", METHODS)
def test_every_recipe_and_preset_resolves(method):
    assert all(resolved(method, preset)[0].preset == preset for preset in PRESETS)
    assert METHODS[method].presets.keys() <= PRESETS.keys()


class Sized:
    num_classes = 10

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count


@pytest.mark.parametrize("epochs", [1, 5, 110])
def test_validation_costs_under_a_tenth_and_ends_the_run(epochs):
    settings, method, _ = resolved(epochs=epochs, precision="fp32")
    planned = validation.plan(settings, method, Splits(Sized(49_000), Sized(1000), ""), torch.device("cpu"))
    due = [epoch for epoch in range(1, epochs + 1) if validation.is_due(epoch, planned)]
    assert (len(due), due[-1]) == (planned.validations, epochs)
    assert len(due) >= min(epochs, 3)
    # Two sets of weights go through 12 forward and 10 backward passes. LAW takes 8 for a training image.
    passes = len(due) * planned.val_samples * 2 * 22 + (epochs - len(due)) * planned.watch_samples * 17
    assert 0.05 < passes / (8 * 49_000 * epochs) < 0.1


def test_time_left_ignores_the_first_slow_step_and_counts_validation():
    pace = Pace(steps=100, epochs=10, validations=2)
    for seconds in (60, 1, 1):
        pace.add_steps(1, seconds)
    pace.add_inspection(7, full=True)
    pace.add_inspection(0.5, full=False)
    assert pace.seconds_left(50, 5) == 50 + 7 + 4 * 0.5


def test_text_survives_the_config_file(tmp_path):
    values = {"data": 'C:\\data\\"é" #1\n\x7f😀.npz', "mean": [0.5, 1e-07], "flip": True}
    write_config(tmp_path / "c.toml", values, {})
    assert read_config(tmp_path / "c.toml").items() >= values.items()


def test_names_may_be_written_as_papers_write_them(train):
    config = train(method="FGSM_RS ", model="ResNet8", preset="Generic", norm="Linf", epochs=1).config
    assert [config[key] for key in ("method", "model", "preset")] == ["fgsm-rs", "resnet8", "generic"]


def test_a_config_as_windows_saves_it(train):
    Path("c.toml").write_bytes('eps = "4/255"\r\nweight-decay = 1e-4\r\nepochs = 9\r\n'.encode("utf-8-sig"))
    config = train(config="c.toml", epochs=1).config
    assert (config["eps"], config["weight_decay"], config["epochs"]) == (4 / 255, 1e-4, 1)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"eps = 8/255", "in quotes"),
        ("eps = 0.1".encode("utf-16"), "UTF-8"),
        (b"format_version = 9", "version 9"),
        (b"lr = 0.1\nflip = True\n", "'flip = True'. Write true and false"),
        (b"method = law\n", "text in quotes"),
        (b'data = "C:\\data\\set.beton"\n', "single quotes"),
        (b"epochs: 3\n", "KEY = VALUE"),
        ("lr =\xa00.1\n".encode(), "xa0"),
        (b"seed = " + b"1" * 5000, "not valid TOML"),
        (b"mean = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 1_000_001, "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_names_its_cause(content, cause, tmp_path):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_config(tmp_path / "c.toml")


def test_a_method_in_l2_does_not_take_a_presets_linf_eps():
    class Round(METHODS["pgd"]):
        norm = "l2"
        eps = 1.5

    assert resolve(Round, {}, "digits", (1, 8, 8))[1].eps == 1.5
