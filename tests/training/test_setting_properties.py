"""Seeded random settings: each is refused in words, or trains, and then survives its own config file."""

import dataclasses
import math
import random
import shutil
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np
import pytest

from fastcore_at import InputError
from fastcore_at.cli.typos import check_training
from fastcore_at.methods import METHODS
from fastcore_at.options import option_types
from fastcore_at.training.config_file import read_config, read_settings, write_config
from fastcore_at.training.loop import Diverged
from fastcore_at.training.presets import PRESETS
from fastcore_at.training.settings import Settings, check_keys, resolve
from tests.support.tiny import gentle, quick

ODD = [
    *(
        "",
        " ",
        "abc",
        "1,2",
        "[]",
        "[[1]]",
        "1/0",
        "0/0",
        "1/2/3",
        "-1",
        "1e400",
        "nan",
        "0x10",
        "1_0",
        "٣",
        "²",
    ),
    *("9" * 5000, "\0", "none", 10**30, 10**400, -0.0, 0, 1, 0.5, 3, math.inf, math.nan, 1j, True, b"1"),
    *(
        [],
        [1, "a"],
        [[1]],
        {},
        {"a": 1},
        np.float32(0.25),
        np.int64(2),
        np.array([1, 2]),
        np.array(2),
        Path("a"),
    ),
]
SHAPE = (3, 32, 32)
# They need files, packages or devices.
OUTSIDE = {"method", "model", "data", "val_data", "test_data", "extra_data", "extra_share", "select_on"}
OUTSIDE |= {"loader", "device", "features", "tensorboard", "preset", "epochs", "strategy_model", "sites"}


def kinds_of(method):
    return option_types(Settings) | method.option_types()


def resolved(method, given, preset="cifar10"):
    settings, options = resolve(method, check_keys(method, given), preset, SHAPE)
    return dataclasses.asdict(settings) | options.options()


def plausible(generator, kind, default):
    if get_origin(kind) is Literal:
        return generator.choice(get_args(kind))
    if kind is bool:
        return generator.choice([True, False, "yes", "off"])
    if isinstance(default, tuple | str):
        return default
    if "int" in str(kind):
        return generator.choice([0, 1, 2, 3, "4", 9.0])
    return generator.choice([0, 0.01, 0.1, "1/4", 0.5, 0.9, 1, 2])


def draw(generator, name, count):
    method = METHODS[name]
    kinds, defaults = kinds_of(method), dataclasses.asdict(Settings()) | method().options()
    keys = generator.sample(sorted(kinds.keys() - OUTSIDE), count)
    return {key: plausible(generator, kinds[key], defaults[key]) for key in keys}


def test_any_value_of_any_option_is_taken_or_refused_in_words():
    owners = {key: method for method in METHODS.values() for key in kinds_of(method)}
    refusals = 0
    for key, method in owners.items():
        for value in ODD:
            try:
                kept = resolved(method, {key: value})[key]
            except InputError:
                refusals += 1
            else:
                assert not isinstance(kept, float) or math.isfinite(kept), (key, value)
    assert refusals > len(owners) * len(ODD) / 2


@pytest.mark.parametrize("name", METHODS)
def test_resolved_settings_come_back_from_their_file(name, tmp_path):
    generator, accepted = random.Random(name), 0
    while accepted < 4:
        given, preset = draw(generator, name, 4) | {"method": name}, generator.choice(list(PRESETS))
        try:
            values = resolved(METHODS[name], given, preset)
        except InputError:
            continue
        accepted += 1
        write_config(path := tmp_path / "config.toml", values, {})
        check_training(given), check_training({"config": path})
        assert resolved(METHODS[name], read_settings(path), preset) == values, given


def test_a_damaged_config_is_read_or_refused_in_words(tmp_path):
    write_config(path := tmp_path / "config.toml", resolved(METHODS["las-at"], {"method": "las-at"}), {})
    whole, generator, refusals = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        start = generator.randrange(len(whole))
        junk = bytes(generator.choices(b'"[]{}=,.-\\\n#0e\xff', k=generator.randrange(3)))
        path.write_bytes(whole[:start] + junk + whole[start + generator.randrange(4) :])
        try:
            check_training({"config": path})
            resolved(METHODS["las-at"], read_settings(path))
        except InputError:
            refusals += 1
    assert 100 < refusals < 300


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(12, 400))]
)
def test_settings_that_are_accepted_train_and_repeat(seed, train):
    generator = random.Random(seed)
    while True:
        name = generator.choice(list(METHODS))
        given = gentle(name) | quick(name) | draw(generator, name, 6)
        try:
            run = train(
                **{"method": name, "model": "tests.support.tiny:tiny_resnet", "batch_size": 48, **given}
            )
            break
        except InputError:
            assert not list(Path().glob("run/[!.]*")), (name, given)
        except Diverged:
            shutil.rmtree("run")
    assert len(run.history) == run.last.epoch == 2
    stored = read_config(run.config_path)
    again = train(config=run.config_path, out="again", batch_size=None, model=None)
    assert again.config == stored
    assert again.tensors_path("last").read_bytes() == run.tensors_path("last").read_bytes()
