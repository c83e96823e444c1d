"""The recipes that ship: each row resolves, takes a step, and keeps what its source fixes."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fastcore_at as fat
from fastcore_at.cli import main
from fastcore_at.errors import InputError
from fastcore_at.methods import METHODS
from fastcore_at.models import build_model
from fastcore_at.training.recipes import read_recipe, recipe_names
from fastcore_at.training.request import read_request
from fastcore_at.training.schedule import rates_at
from fastcore_at.training.settings import resolve
from tests.support.tiny import batch, quick, sgd, stripes, tiny_resnet

RECIPES = {name: read_recipe(name) for name in recipe_names()}
SETS = {
    "cifar10": (32, 10),
    "cifar100": (32, 100),
    "gtsrb": (32, 43),
    "tiny-imagenet": (64, 200),
    "imagenet": (224, 1000),
}


def resolved(row, **changes):
    request = read_request(row.settings | changes, None)
    side, _ = SETS[preset := row.settings["data"]]
    return resolve(request.method, request.given, preset, (3, side, side))


def row_of(recipe, label):
    return RECIPES[recipe].rows_for([], [label])[0]


def test_every_table_has_a_recipe_and_the_manual_lists_it():
    tables = {f"law-table{n}" for n in range(1, 15)} | {f"las-table{n}" for n in range(1, 6)}
    assert tables | {"fastat-cifar10", "fastat-cifar100", "fastat-tiny-imagenet"} <= RECIPES.keys()
    manual = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text()
    listed = dict(re.findall(r"^\| `([\w-]+)` \| (\d+) \|", manual, re.MULTILINE))
    assert listed == {name: str(len(each.rows)) for name, each in RECIPES.items() if len(each.rows) > 1}


@pytest.mark.parametrize("name", RECIPES)
def test_each_row_pins_its_run_and_resolves(name):
    recipe, runs = RECIPES[name], set()
    for row in recipe.rows:
        assert {"model", "epochs", "schedule", "select_on"} <= row.settings.keys()
        settings, method = resolved(row)
        assert 0 < rates_at(settings, 300, 1000)[0] <= settings.lr
        method.confidence(SETS[settings.preset][1])
        runs.add((settings, method))
        if row.published:
            assert recipe.expects["preset"] == settings.preset
            assert {*row.published.best, *row.published.last} <= set(recipe.scoring["attacks"])
    assert len(runs) == len(recipe.rows), "two rows are the same run"


def test_each_distinct_method_takes_a_step():
    distinct = {}
    for row in (row for recipe in RECIPES.values() for row in recipe.rows):
        method = resolved(row, **quick(row.method))[1]
        # Rows that differ only in the size of a number take the same path.
        path = tuple(
            bool(value) if isinstance(value, float) else value for value in method.options().values()
        )
        distinct[row.method, path] = method
    for (name, _), method in distinct.items():
        model = tiny_resnet(10)
        before = model.linear.weight.clone()
        options = {
            key: value for key, value in method.options().items() if key in METHODS[name].option_types()
        }
        extent = {"samples": 8, "batches_per_epoch": 1, "epochs": 2}
        step = fat.make_step(model, sgd(model), method=name, precision="fp32", **extent, **options)
        step(*batch(), torch.arange(8))
        assert model.linear.weight.isfinite().all() and not model.linear.weight.equal(before), name


def kind_of_run(row):
    """What `train` does around the method's step."""
    settings = resolved(row)[0]
    parts = settings.cutout, settings.auto_augment, settings.clip_norm, settings.phase_ends, settings.mean
    return settings.preset, settings.schedule, settings.optimizer, settings.select_on, *map(bool, parts)


@pytest.mark.parametrize("key", [kind_of_run, pytest.param(repr, marks=pytest.mark.exhaustive)])
def test_rows_train_on_stand_in_data(workdir, key):
    data, test = stripes(22, classes=11), stripes(11, seed=1, classes=11)
    np.savez("set.npz", x_train=data.images, y_train=data.labels, x_test=test.images, y_test=test.labels)
    rows = {key(row): row for recipe in RECIPES.values() for row in recipe.rows}
    for number, row in enumerate(rows.values()):
        settings = resolved(row)[0]
        small = {"model": "tests.support.tiny:tiny_resnet", "batch_size": 8, "hold_out": 2, "val_samples": 2}
        small |= {"epochs": 5 if settings.phase_ends else 1, "image_size": 16 * bool(settings.image_size)}
        stand_in = {
            "data": "set.npz",
            "preset": settings.preset,
            "precision": "fp32",
            **small,
            **quick(row.method),
        }
        run = fat.train(**row.settings | stand_in, out=f"run{number}", progress=False)
        assert run.history[-1]["train"]["loss"] is not None, row.label


def test_each_model_takes_its_recipes_images():
    pairs = {(row.settings["model"], row.settings["data"]) for each in RECIPES.values() for row in each.rows}
    for name, (side, classes) in ((name, SETS[data]) for name, data in pairs):
        with torch.device("meta"):
            assert build_model(name, classes)(torch.empty(2, 3, side, side)).shape == (2, classes)


@pytest.mark.parametrize(
    "recipe, label, figures",
    [
        ("law-table4", "FGSM-LAW", {"best": 49.36, "last": 49.36}),
        ("law-table4", "FGSM-RS", {"best": 37.07, "last": 0.0}),
        ("law-table11", "lambda = 14", {"last": 48.05}),
        ("las-table1", "LAS-AWP", {"best": 50.77}),
        ("fastat-cifar10", "PGD-AT", {"last": 44.33}),
        ("fastat-tiny-imagenet", "LIET", {"best": 19.88}),
    ],
)
def test_a_figure_is_of_the_checkpoint_that_its_source_scored(recipe, label, figures):
    published = dataclasses.asdict(row_of(recipe, label).published)
    assert {key: published[key]["aa"] for key in ("best", "last") if published[key]} == figures


def test_the_law_row_is_the_default_law_under_the_papers_selection():
    settings, method = resolved(row_of("law-table4", "FGSM-LAW"))
    usual = resolve(METHODS["law"], {"data": "cifar10"}, "cifar10", (3, 32, 32))
    selection = {"select_on": "test", "val_samples": 10000, "validations": 110}
    assert (settings, method) == (dataclasses.replace(usual[0], **selection), usual[1])


@pytest.mark.parametrize("name", ["fastat-cifar10", "fastat-cifar100", "fastat-tiny-imagenet"])
def test_the_benchmarks_protocol_replaces_each_methods_own(name):
    for row in RECIPES[name].rows:
        settings, method = resolved(row)
        assert (settings.batch_size, settings.mean, settings.pad, settings.flip) == (128, (), 4, True)
        assert (method.averaging == "none") if row.label == "PGD-AT" else (method.ema_decay == 0.9995)
        if row.method != "liet":
            once, twice = 0.6 + 0.4 / 10, 0.36 + 0.4 / 10
            expected = {"aaer": 1, "pco": twice, "rs-cs": twice, "mep-cs": twice}.get(row.method, once)
            assert method.confidence(10) == pytest.approx(expected), row.label
        start, end = rates_at(settings, 0, 1000), rates_at(settings, 999, 1000)
        expected = ((0.004, 0.9), (0.093, 0.9)) if row.method == "free" else ((0.004, 0.95), (0, 0.95))
        assert [*start, *end] == pytest.approx([*expected[0], *expected[1]], abs=5e-4), row.label


def test_train_runs_a_one_row_recipe_and_the_users_options_win(workdir):
    settings = 'method = "fgsm", data = "stripes.beton", model = "resnet8", epochs = 9, lr = 0.03, cutout = 2'
    Path("mine.toml").write_text(f"settings = {{ {settings} }}")
    Path("over.toml").write_text("cutout = 3\nepochs = 5")
    with pytest.raises(SystemExit) as ending:
        main(["train", "--recipe", "mine.toml", "--config", "over.toml", "--epochs", "1"])
    assert ending.value.code == 0
    config = fat.train(config="runs/mine-fgsm-stripes-0/config.toml", out="runs/mine-fgsm-stripes-0").config
    assert [config[key] for key in ("method", "lr", "cutout", "epochs")] == ["fgsm", 0.03, 3, 1]


@pytest.mark.parametrize("layer", ["recipe", "config"])
@pytest.mark.parametrize(
    "given, expected",
    [
        ({"norm": "L2"}, {"eps": 0.5, "lr": 0.3}),
        ({"norm": "linf", "optimizer": "muon"}, {"eps": 4 / 255, "lr": 0.3}),
        ({"optimizer": "adamw"}, {"lr": 0.001, "weight_decay": 0.01}),
        ({"optimizer": "sgd", "lr": 0.05}, {"lr": 0.05}),
        ({"phase_ends": ""}, {"phase_sizes": ()}),
        ({"averaging": "none"}, {"averaging": "none"}),
    ],
)
def test_what_went_with_a_replaced_choice_is_dropped(tmp_path, layer, given, expected):
    text = """
        method = "pgd"\ndata = "cifar10"\neps = "4/255"\naveraging = "ema"\nema_decay = 0.9
        optimizer = "muon"\nlr = 0.3\nfilter_rate = 0.1
        phase_ends = [0.5]\nphase_sizes = [0.5]\nphase_batches = [1]
    """
    path = tmp_path / "mine.toml"
    path.write_text(("[settings]" if layer == "recipe" else 'norm = "linf"') + text)
    request = (
        read_request({"recipe": path, **given}, None) if layer == "recipe" else read_request(given, path)
    )
    settings, method = resolve(request.method, request.given, "cifar10", (3, 32, 32))
    assert expected.items() <= (dataclasses.asdict(settings) | method.options()).items()


def test_a_config_that_names_no_norm_keeps_its_eps(tmp_path):
    (tmp_path / "mine.toml").write_text('data = "cifar10"\neps = 2')
    assert read_request({"norm": "l2"}, tmp_path / "mine.toml").given["eps"] == 2


def test_a_recipes_keys_may_have_hyphens_as_a_configs_may(tmp_path):
    (tmp_path / "mine.toml").write_text("settings.batch_size = 8\n[[rows]]\nsettings.batch-size = 4")
    assert read_recipe(tmp_path / "mine.toml").rows[0].settings == {"method": "law", "batch_size": 4}


def test_train_takes_the_row_of_its_method_from_a_table():
    assert read_request({"recipe": "law-table9", "method": "ckpt"}, None).given["lr"] == 0.3
    with pytest.raises(InputError, match=r"10 such rows.*--method"):
        read_request({"recipe": "law-table9"}, None)


@pytest.mark.parametrize(
    "text, words",
    [
        ("epochs = 3", "Unknown key 'epochs'"),
        ("settings.seed = 1", "seed does not belong"),
        ("rows = [1]", r"\[\[rows\]\]"),
        ("settings = 1", "settings must be a table"),
        ("[[rows]]\n[[rows]]", "a label of its own"),
        ("[[rows]]\npublished.best = 3", "best must be a table"),
        ("[[rows]]\npublished.best.cw = 3", "Unknown attack"),
        ("[[rows]]\npublished.best.aa = 'high'", "aa must be a number"),
        ("format_version = 2", "Upgrade"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, text, words):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        read_recipe(tmp_path / "bad.toml")


def test_the_recipes_command_shows_settings_figures_and_guesses(capsys):
    for arguments in ([], ["law-table10"]):
        with pytest.raises(SystemExit):
            main(["recipes", *arguments])
    shown = capsys.readouterr().out
    assert shown.index("law-table2 ") < shown.index("law-table10 ")
    assert all(
        words in shown for words in ("gate_threshold=0.75", "aa=52.29", "guess:    The author advises")
    )
