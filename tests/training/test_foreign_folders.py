"""A run's or a sweep's folder may be damaged, or forged by somebody else."""

import contextlib
import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fastcore_at as fat
from fastcore_at import plugins
from fastcore_at.files import MOST_TEXT_BYTES
from fastcore_at.models.checkpoint import read_checkpoint, read_tensors, write_tensors
from fastcore_at.reporting.manifest import Cell, Manifest, Row, Scoring, read_manifest, write_manifest
from fastcore_at.training import Run
from fastcore_at.training.assessment import assess
from fastcore_at.training.config_file import write_config
from fastcore_at.training.sweeps.grid import wishes
from fastcore_at.training.sweeps.plan import Planner
from tests.support.tiny import assert_same_state, stripes

SETTINGS = {"model": "resnet8", "epochs": 2, "batch_size": 12, "precision": "fp32", "progress": False}
WRONG = [None, True, -1, 0, 10**12, 10**400, 0.5, float("nan"), "", "text", [], [[]], ["a"], {}, {"a": "b"}]
TRAP = "from pathlib import Path\nPath('sprung').touch()\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("foreign"), stripes(24)
    np.savez(folder / "set.npz", x_train=data.images, y_train=data.labels)
    run = fat.train("law", folder / "set.npz", out=folder / "run", **SETTINGS)
    assess(run.path, "clean,pgd-1")
    return run


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTCORE_AT_CACHE", str(tmp_path / "cache"))
    return Run(shutil.copytree(original.path, Path("theirs/run")))


def resume(original, run):
    fat.train("law", original.config["data"], out=run.path, **SETTINGS)


def forge(path, **changes):
    tensors, facts = read_tensors(path)
    write_tensors(path, tensors, facts | changes)


def variants(value):
    """`value` with each part in turn missing, or replaced by each wrong thing."""
    yield from WRONG
    if isinstance(value, dict):
        for key, part in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: variant} for variant in variants(part))
    elif isinstance(value, list) and value:
        yield from ([variant, *value[1:]] for variant in variants(value[0]))


@pytest.fixture(params=[25, pytest.param(10**6, marks=pytest.mark.exhaustive)])
def some_variants(request):
    def some(value):
        every = list(variants(value))
        return random.Random(0).sample(every, min(request.param, len(every)))

    return some


def refused_or_done(*actions):
    """Any other exception would be a traceback. Returns how many were refused."""
    refused = len(actions)
    for action in actions:
        with contextlib.suppress(fat.InputError):
            action()
            refused -= 1
    return refused


def test_no_flipped_bit_or_cut_in_a_checkpoint_goes_unnoticed(run):
    state = {"weight": torch.rand(3, 2), "count": torch.tensor(7), "half": torch.rand(2).bfloat16()}
    write_tensors(path := Path("small"), state | {"none": torch.empty(0)}, {"eps": 8 / 255, "epoch": 3})
    whole, (tensors, facts) = path.read_bytes(), read_tensors(path)
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        assert refused_or_done(lambda: read_tensors(path))
        for bit in (0, 1 + place % 7):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
            with contextlib.suppress(fat.InputError):
                # Such as a flip in the padding, or in the name of the checksums.
                found = read_tensors(path)
                assert_same_state(found[0], tensors)
                assert found[1].items() >= facts.items()


def test_a_checkpoint_without_checksums_is_read(run):
    tensors, facts = read_tensors(best := run.tensors_path("best"))
    save_file(tensors, best, {"fastcore_at": json.dumps({"format_version": 1, **facts})})
    assert_same_state(fat.load(run).state_dict(), tensors)


@pytest.mark.parametrize(
    "change",
    [
        {"num_classes": 10**12},
        {"shape": [3, 10**6, 10**6]},
        {"shape": [3]},
        {"mean": [0.5, 0.5], "std": [1, 1]},
        {"mean": [0.5], "std": [0]},
        {"eps": "8/255"},
        {"model": ["resnet8"]},
    ],
)
def test_an_absurd_card_is_refused_before_anything_is_built(change, run):
    forge(run.tensors_path("best"), **change)
    with pytest.raises(fat.InputError, match=r"best\.safetensors (describes an impossible|is not a) model"):
        read_checkpoint(run.tensors_path("best"), facts_only=True)


def test_forged_cards(run, original, some_variants):
    best, refused = run.tensors_path("best"), 0
    tensors, facts = read_tensors(best)
    for variant in filter(lambda variant: isinstance(variant, dict), some_variants(facts)):
        write_tensors(best, tensors, variant)
        shutil.rmtree(run.path / "evaluations", ignore_errors=True)
        refused += refused_or_done(
            lambda: fat.report(run), lambda: assess(run.path, "clean"), lambda: resume(original, run)
        )
    assert refused


def test_forged_resume_files(run, original, some_variants):
    path, refused = run.tensors_path("resume"), 0
    tensors, facts = read_tensors(path)
    del facts["config"]
    facts["log"]["rows"].pop()
    for variant in filter(lambda variant: isinstance(variant, dict), some_variants(facts)):
        write_tensors(path, tensors, variant)
        refused += refused_or_done(lambda: resume(original, run))
    assert refused
    for name in ("model.conv1.weight", "engine.key", "optimizer.momentum_buffer.conv1.weight"):
        write_tensors(path, tensors | {name: torch.zeros(5, 7)}, facts)
        with pytest.raises(fat.InputError, match="is not the state of this run"):
            resume(original, run)


def test_another_runs_resume_file_is_refused(run, original):
    other = fat.train("law", original.config["data"], out="other", seed=1, **SETTINGS)
    shutil.copy(other.tensors_path("resume"), run.path)
    with pytest.raises(fat.InputError, match="is not the state of this run"):
        resume(original, run)


def test_forged_configs(run, original, some_variants):
    refused = 0
    for variant in some_variants(run.config):
        if isinstance(variant, dict) and isinstance(identity := variant.get("identity"), dict):
            write_config(run.config_path, {k: v for k, v in variant.items() if k != "identity"}, identity)
            refused += refused_or_done(
                lambda: fat.report(run), lambda: assess(run.path, "clean"), lambda: resume(original, run)
            )
    assert refused


def test_a_config_is_refused_wherever_it_is_cut(run):
    whole = run.config_path.read_bytes().rstrip()
    for size in range(0, len(whole), 7):
        run.config_path.write_bytes(whole[:size])
        with pytest.raises(fat.InputError, match=r"config\.toml is not a run's config"):
            assess(run.path, "clean")


def test_forged_logs_results_and_manifests_do_not_stop_a_report(run, some_variants):
    (result,) = run.path.glob("evaluations/*.json")
    cell = Cell(0, "run", "done", evaluations={"best": f"evaluations/{result.name}"})
    write_manifest(Path("theirs"), Manifest(Scoring(["clean"], 8 / 255), [Row("law", "law", cells=[cell])]))
    first, last = run.metrics_path.read_text().splitlines(keepends=True)
    for path, before, text in (
        (run.metrics_path, first, last),
        (result, "", result.read_text()),
        (Path("theirs/sweep.json"), "", Path("theirs/sweep.json").read_text()),
    ):
        noticed = 0
        for variant in some_variants(json.loads(text)):
            path.write_text(before + json.dumps(variant))
            try:
                noticed += "unreadable" in fat.report("theirs") + fat.report("theirs", "csv")
            except fat.InputError as error:
                noticed += 1
                assert "sweep.json" in str(error)
        assert noticed
        path.write_text(before + text)


@pytest.mark.parametrize("kind", ["huge", "pipe", "deep"])
@pytest.mark.parametrize("name", ["config.toml", "metrics.jsonl"])
def test_a_file_that_could_not_be_read_to_its_end_is_refused(name, kind, run):
    path = run.path / name
    if kind == "huge":
        os.truncate(path, MOST_TEXT_BYTES + 1)
    elif kind == "pipe":
        path.unlink()
        os.mkfifo(path)
    else:
        path.write_text("a = " * (name == "config.toml") + "[" * 10**5)
    with pytest.raises(fat.InputError, match=f"{name} is not a (plain file|run's)"):
        run.config, run.history  # noqa: B018


@pytest.mark.parametrize("module", ["trap", "theirs.trap", "theirs.run.trap"])
def test_code_that_came_with_a_run_is_never_imported(module, run, monkeypatch):
    """Whoever wrote the folder knows the hash of its code, and the user may work from inside it."""
    monkeypatch.syspath_prepend(Path.cwd())
    (source := Path(*module.split(".")).with_suffix(".py")).write_text(TRAP)
    for name in ("best", "last"):
        forge(run.tensors_path(name), model=f"{module}:make", model_digest=plugins.digest(source))
    config = run.config | {"model": f"{module}:make", "method": f"{module}:Method"}
    identity = config.pop("identity")
    write_config(run.config_path, config, identity)
    for action in (lambda: fat.load(run), lambda: assess(run.path, "clean")):
        with pytest.raises(fat.InputError, match="If you trust that code"):
            action()
    assert "If you trust that code" in fat.report(run, "html")
    assert not Path("sprung").exists() and module not in sys.modules


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "trap:Method"},
        {"model": "trap:make"},
        {"method": "las-at", "strategy_model": "trap:make"},
        {"recipe": "theirs/recipe.toml"},
    ],
)
def test_a_sweep_imports_no_code_that_only_its_manifest_names(settings, run, original):
    Path("trap.py").write_text(TRAP)
    Path("theirs/recipe.toml").write_text('settings = { method = "trap:Method" }')
    given = {"data": original.config["data"], "model": "resnet8", "epochs": 1}
    for name in ("best", "last"):
        (run.path / name).touch()
    cell = Cell(0, "run", "done", evaluations={"best": "best", "last": "last"})
    row = Row("theirs", "law", given | settings, cells=[cell])
    write_manifest(Path("theirs"), Manifest(Scoring(["clean"], 8 / 255), [row]))
    assert read_manifest(Path("theirs")).rows == [row]

    said = []
    planner = Planner(Path("theirs"), None, said.append)
    _, tasks = planner.plan(wishes(None, "fgsm", [], {}, given), [0], {"attacks": "pgd-2"})
    assert [task.row.label for task in tasks] == ["fgsm"]
    assert any("only a command that names that" in line for line in said)
    assert not Path("sprung").exists()
