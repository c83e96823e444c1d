"""What a sweep decides before it starts a worker."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fastcore_at as fat
from fastcore_at.errors import InputError
from fastcore_at.loaders import pack
from fastcore_at.reporting.manifest import read_manifest, write_manifest
from fastcore_at.training.sweeps import devices
from fastcore_at.training.sweeps.estimate import Estimate
from fastcore_at.training.sweeps.folder import locked
from tests.support.tiny import stripes, tiny_resnet

QUICK = {"data": "stripes.beton", "model": "resnet8", "epochs": 1, "batch_size": 48, "out": "out"}
RECIPE = """
title = "A table"
source = "A paper"
seeds = [3, 4]
guesses = ["shared"]
expects = { preset = "generic", images = 96 }
scoring = { attacks = ["clean", "fgsm"], eps = "4/255" }
settings = { data = "stripes.beton", model = "resnet8", epochs = 1, eps = "4/255" }

[[rows]]
label = "Ours"
guesses = ["own"]
settings = { method = "law", lr = 0.05 }
published = { best = { clean = 80.5 } }

[[rows]]
label = "Theirs"
settings.method = "pgd"
missing = "No code."
"""


@pytest.fixture
def plan(workdir, monkeypatch):
    """A sweep without workers. Returns its manifest, and the cells that they would be given."""
    tasks = []

    class Idle:
        def __init__(self, given, *rest):
            tasks[:] = given

        def run(self, slots):
            pass

    monkeypatch.setattr("fastcore_at.training.sweeps.sweeping.Pool", Idle)
    Path("table.toml").write_text(RECIPE)

    def plan(**options):
        usual = {"out": "out"} if "recipe" in options else QUICK
        return fat.sweep(**usual | options).manifest, list(tasks)

    return plan


def finish(manifest, tasks):
    for task in tasks:
        run = fat.train(**task.row.settings, seed=task.cell.seed, out=Path("out", task.cell.folder))
        task.cell.status, task.cell.evaluations = "done", {"best": "best.json", "last": "last.json"}
        for name in task.cell.evaluations.values():
            (run.path / name).touch()
    write_manifest(Path("out"), manifest)


def names(tasks):
    return list(map(str, tasks))


def test_rows_are_methods_by_every_choice_and_a_whole_seed_comes_first(plan):
    vary = {"milestones": "[0.5,0.7],[0.9]", "lr": [0.1, 0.2]}
    manifest, tasks = plan(methods="law, fgsm,law", seeds="1,0", vary=vary)
    assert len(manifest.rows) == 8 and [task.cell.seed for task in tasks] == [0] * 8 + [1] * 8
    row = manifest.rows[1]
    assert row.label == "law, milestones=[0.5,0.7], lr=0.2"
    assert (row.settings["milestones"], row.settings["lr"]) == ([0.5, 0.7], 0.2)
    assert read_manifest(Path("out")) == manifest


def test_any_label_gives_a_folder_of_its_own_inside_the_sweep(plan):
    labels = ["../../x", "x", "X", "$(x) `y`; <z>", "é" * 300, "é" * 301, "..", ""]
    Path("odd.toml").write_text("".join(f"[[rows]]\nlabel = {json.dumps(label)}\n" for label in labels))
    manifest, tasks = plan(recipe="odd.toml", **QUICK)
    assert [row.label for row in manifest.rows] == labels
    for task in tasks:
        Path("out", task.cell.folder).mkdir()
    assert len(list(Path("out").glob("[!.]*seed0"))) == len(labels)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"methods": "law,lwa"}, "Unknown method 'lwa'"),
        ({"methods": "law,fgsm", "vary": {"gate_threshold": "0.6"}}, "fgsm, gate_threshold=0.6: gate_thr"),
        ({"vary": {"eps": "4/255,8"}}, "law, eps=8: .*8/255"),
        ({"vary": {"model": "resnet8,resnet9"}, "model": None}, "Unknown model"),
        ({"vary": {"smoothing": "0.1,0.8"}}, "true class"),
        ({"vary": {"lr": ""}}, "at least one value"),
        ({"vary": {"seed": "0,1"}}, "--seeds"),
        ({"vary": {"epochs": "1,2"}}, "epochs is given twice"),
        ({"vary": {"norm": "linf,l2"}}, "--eval-norm"),
        ({"seeds": "0,x"}, "seed must be a whole number"),
        ({"attacks": "pgd"}, "Unknown attack"),
        ({"eval_eps": 8}, "8/255"),
        ({"samples": 0}, "samples must be at least 1"),
        ({"select_on": "test"}, "needs a test set"),
        ({"device": "cpu,gpu"}, "Unknown device 'gpu'"),
        ({"model": tiny_resnet()}, "MODULE:FACTORY"),
        ({"data": stripes()}, "from files"),
        ({"out": "stripes.beton"}, "is a file"),
        ({"rows": "Ours"}, "--recipe"),
        ({"recipe": "law-table"}, "Did you mean law-table"),
        ({"recipe": "table.toml", "rows": "Our"}, "Did you mean Ours"),
        ({"recipe": "table.toml", "methods": "trades"}, "only for law, pgd"),
        ({"recipe": "table.toml", "methods": "pgd"}, "cannot be run: No code"),
    ],
)
def test_a_mistake_in_any_cell_is_refused_before_anything_is_written(plan, options, words):
    with pytest.raises(InputError, match=words):
        plan(**options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "options, eps, norm",
    [
        ({"eps": "4/255"}, 4 / 255, "linf"),
        ({"eps": 3, "norm": "l2"}, 3, "l2"),
        ({"vary": {"eps": "2/255,4/255"}}, 8 / 255, "linf"),
        ({"vary": {"eps": "2/255,4/255"}, "preset": "digits"}, 0.1, "linf"),
        ({"vary": {"eps": "2/255,4/255"}, "eval_eps": "3/255"}, 3 / 255, "linf"),
        ({"vary": {"norm": "linf,l2"}, "eval_norm": "l2"}, 0.5, "l2"),
        ({"recipe": "table.toml", "eps": "2/255"}, 4 / 255, "linf"),
        ({"recipe": "table.toml", "eval_norm": "l2"}, 0.5, "l2"),
        ({"recipe": "table.toml", "norm": "l2"}, 0.5, "l2"),
        ({"recipe": "table.toml", "norm": "l2", "eps": 0.25}, 0.25, "l2"),
    ],
)
def test_all_cells_are_scored_at_one_eps(plan, options, eps, norm):
    scoring = plan(**options)[0].scoring
    assert (scoring.eps, scoring.norm) == (eps, norm)


def test_a_folder_grows_and_keeps_what_is_finished(plan, capsys):
    finish(*plan(methods="fgsm", attacks="fgsm,clean"))
    manifest, tasks = plan(methods="fgsm,law", seeds=[0, 1])
    assert names(tasks) == ["law, seed 0", "fgsm, seed 1", "law, seed 1"]
    assert manifest.scoring.attacks == ["fgsm", "clean"]

    manifest, tasks = plan(methods="pgd", epochs=2, attacks="clean,fgsm")
    assert names(tasks) == ["pgd, seed 0"]
    assert [(row.label, len(row.cells)) for row in manifest.rows] == [("fgsm", 1), ("pgd", 1)]
    assert "pgd and fgsm were given different epochs" in capsys.readouterr().err

    stored = Path("out/sweep.json").read_text()
    with pytest.raises(InputError, match=r"epochs \(1 there, 2 now\)"):
        plan(methods="fgsm", seeds=5, epochs=2)
    shutil.copy("stripes.beton", "copy.beton")
    Path("stripes.beton").unlink()
    pack(stripes(seed=1), Path("stripes.beton"))
    with pytest.raises(InputError, match="the content of data"):
        plan(methods="fgsm")
    assert Path("out/sweep.json").read_text() == stored
    assert plan(methods="fgsm", data="copy.beton")[1] == []

    manifest, tasks = plan(methods="pgd", data="copy.beton", eval_eps="2/255")
    assert [(str(task), task.is_trained) for task in tasks] == [
        ("fgsm, seed 0", True),
        ("pgd, seed 0", False),
    ]
    finish(manifest, tasks[:1])
    shutil.rmtree("out/fgsm-seed0")
    assert names(plan(methods="fgsm")[1]) == ["fgsm, seed 0"]


def test_a_run_cannot_take_a_sweeps_folder(plan):
    plan()
    with pytest.raises(InputError, match="holds a sweep"):
        fat.train(**QUICK)
    assert plan()[1]


def test_two_sweeps_cannot_share_a_folder(plan):
    with locked(Path("out"), print), pytest.raises(InputError, match="Another sweep"):
        plan()
    assert plan()[1]


@pytest.mark.parametrize("damage", ["{", '{"format_version": 1}', "outside"])
def test_a_damaged_manifest_is_refused(plan, damage):
    plan()
    path = Path("out/sweep.json")
    path.write_text(path.read_text().replace("law-seed0", "../x") if damage == "outside" else damage)
    with pytest.raises(InputError, match="not a sweep's manifest"):
        plan()


def test_a_recipe_brings_its_rows_seeds_scoring_and_guesses(plan):
    manifest, tasks = plan(recipe="table.toml")
    ours, theirs = manifest.rows
    assert names(tasks) == ["Ours, seed 3", "Ours, seed 4"]
    assert (ours.guesses, ours.published.best, ours.published.eps) == (
        ["shared", "own"],
        {"clean": 80.5},
        4 / 255,
    )
    assert (theirs.missing, theirs.cells, manifest.scoring.attacks) == ("No code.", [], ["clean", "fgsm"])


@pytest.mark.parametrize(
    "options, departures",
    [
        ({}, []),
        ({"seeds": 9, "precision": "fp32", "fuse": False, "attacks": "pgd-3", "samples": 10**6}, []),
        ({"epochs": "1", "batch_size": 128, "eps": 4 / 255, "regularizer_weight": 12}, []),
        ({"epochs": 2, "lr": 0.1}, ["epochs", "lr"]),
        ({"vary": {"gate_threshold": "0.5,0.82"}}, ["gate_threshold"]),
        ({"preset": "digits"}, ["data"]),
        ({"data": "fewer.beton"}, ["data"]),
        ({"val_data": "fewer.beton"}, ["val_data"]),
        ({"eval_eps": "8/255", "samples": 3, "step_size": 0.001}, ["eval_eps", "step_size", "samples"]),
    ],
)
def test_the_users_options_win_and_are_named_where_they_change_the_experiment(plan, options, departures):
    pack(stripes(48, seed=1), Path("fewer.beton"))
    row = plan(recipe="table.toml", **options)[0].rows[0]
    assert row.departures == departures
    assert row.settings["lr"] == options.get("lr", 0.05)


def test_a_lone_row_is_run_with_each_method(plan):
    Path("lone.toml").write_text(RECIPE.rpartition("[[rows]]")[0])
    rows = plan(recipe="lone.toml", methods="law,fgsm")[0].rows
    found = [(row.label, row.settings["method"], row.settings["lr"], row.departures) for row in rows]
    assert found == [("Ours", "law", 0.05, []), ("Ours, fgsm", "fgsm", 0.05, ["method"])]


def test_the_estimate_scales_one_cells_pace_by_each_cells_work(plan):
    manifest, tasks = plan(methods="fgsm,pgd", vary={"epochs": "100,300"}, epochs=None, attacks="clean")
    estimate = Estimate(tasks, manifest.scoring)
    assert estimate.seconds_left(tasks, 1) is None
    estimate.paced(tasks[0], whole=50, left=20, start_up=0)
    # fgsm costs 5 passes an image, and pgd 23.
    assert estimate.seconds_left(tasks, 1) == pytest.approx(20 + 150 + 230 + 690, rel=0.001)
    assert estimate.seconds_left(tasks, 2) == pytest.approx(690, rel=0.001)
    estimate.paced(tasks[2], whole=100, left=100, start_up=7)
    estimate.scored(tasks[0], seconds=10)
    assert estimate.seconds_left(tasks[2:3], 1) == pytest.approx(100 + 2 * 10)


@pytest.mark.parametrize(
    "named, visible, seen",
    [
        ("auto", None, ["0", "1", "2"]),
        ("cuda", "4,GPU-a,6", ["4", "GPU-a", "6"]),
        ("cuda:2,cuda:2", "4,5,6", ["6", "6"]),
    ],
)
def test_each_worker_sees_only_its_own_gpu(monkeypatch, named, visible, seen):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    slots = devices.slots_for(named)
    assert [(slot.device, slot.environment["CUDA_VISIBLE_DEVICES"]) for slot in slots] == [
        ("cuda", each) for each in seen
    ]


def test_a_sweep_under_torchrun_is_refused(plan, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="without torchrun"):
        plan()
