"""Sweeps with real worker processes."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastcore_at as fat
from fastcore_at.cli import main
from fastcore_at.errors import FastcoreError
from fastcore_at.reporting.manifest import read_manifest
from fastcore_at.training import Run
from fastcore_at.training.assessment import assess
from fastcore_at.training.sweeps.devices import Slot
from tests.support import accidents, mishaps
from tests.support.children import command
from tests.support.tiny import assert_same_state, stripes

QUICK = {
    "data": "stripes.beton",
    "model": "tests.support.tiny:tiny_resnet",
    "epochs": 2,
    "batch_size": 16,
    "device": "cpu",
    "precision": "fp32",
}
OPTIONS = [f"--{key.replace('_', '-')}={value}" for key, value in QUICK.items()]
METHODS = f"law,{mishaps.NAME}"


@pytest.fixture(autouse=True)
def _one_thread(workdir, monkeypatch):
    """In every worker, whatever this process has, so that runs agree bit for bit."""
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    mishaps.arrange()


def scores(folder):
    lines = csv.DictReader(io.StringIO(fat.report([folder], format="csv")))
    return [
        [line[key] for key in ("label", "checkpoint", "attack", "mean", "sample_sd", "n")] for line in lines
    ]


def statuses(folder):
    return [cell.status for row in read_manifest(Path(folder)).rows for cell in row.cells]


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("*-seed0/**/*") if path.is_file()}


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] != "Z"


def test_killed_half_way_and_started_again_it_ends_with_the_same_table(capsys):
    unbroken = fat.sweep(METHODS, [0, 1], out="unbroken", **QUICK)
    assert len(set(mishaps.workers())) == 1, "one worker serves every cell"
    assert "Estimated total time" in capsys.readouterr().err

    arguments = ["sweep", "--methods", METHODS, "--seeds", "0,1", *OPTIONS, "--out", "broken"]
    mishaps.arrange("none", "none", "SIGKILL")
    killed = subprocess.run([sys.executable, "-m", "fastcore_at", *arguments], timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert statuses("broken") == ["done", "done", "done", "pending"]
    before, orphan = stamps("broken"), mishaps.workers()[-1]

    with pytest.raises(SystemExit) as ending:
        main(arguments)
    assert ending.value.code == 0
    assert capsys.readouterr().out.strip() == fat.report(["broken"]).strip()
    assert scores("broken") == scores("unbroken") and len(scores("broken")) == 8
    assert stamps("broken") == before
    assert len(mishaps.workers()) == 8, "no epoch was trained twice"
    assert not is_alive(orphan)
    cell = unbroken.runs[mishaps.NAME, 1].path
    last = (
        fat.load(run, checkpoint="last", model=QUICK["model"]) for run in (cell, "broken" / Path(cell.name))
    )
    assert_same_state(*(model.state_dict() for model in last))

    # Nothing is left to do, so no worker starts.
    everything = {path: path.stat().st_mtime_ns for path in Path("broken").glob("*/**/*")}
    assert not fat.sweep(METHODS, "0,1", out="broken", **QUICK).failures
    assert everything == {path: path.stat().st_mtime_ns for path in Path("broken").glob("*/**/*")}


def test_an_error_a_full_disk_a_dead_worker_and_a_divergence_each_cost_one_cell(capsys):
    # On the full disk, the worker cannot even write its log.
    mishaps.arrange("raise", "full", "die")
    Path("json.py").write_text("raise SystemExit('A worker imported from the working folder.')")
    arguments = ["sweep", "--methods", mishaps.NAME, "--vary", "lr=0.1,0.3,0.2,1e30,0.05", *OPTIONS]
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    assert statuses("runs/sweep") == [*["failed"] * 4, "done"]
    for words in (
        "lr=0.1, seed 0: RuntimeError: a <bug>\n",
        ".safetensors: File too large. Make room",
        "lr=0.2, seed 0: Its process died",
        "non-finite",
    ):
        assert words in ending.value.code
    assert "lr=0.05" in capsys.readouterr().out
    assert "Traceback" in next(Path("runs/sweep/logs").glob("*lr-0.1-seed0.log")).read_text()
    assert not any(map(is_alive, mishaps.workers()))


def test_a_signal_saves_and_leaves_no_worker_and_the_sweep_can_then_be_extended(capsys):
    mishaps.arrange("SIGINT")
    with pytest.raises(KeyboardInterrupt):
        fat.sweep(mishaps.NAME, [0, 1], out="out", eps="4/255", eval_eps="6/255", **QUICK)
    assert not is_alive(mishaps.workers()[0])
    assert statuses("out") == ["pending", "pending"]
    assert "Stopped and saved at step 6" in next(Path("out/logs").glob("*seed0.log")).read_text()

    result = fat.sweep(mishaps.NAME, [0, 2], out="out", eps="4/255", **QUICK | {"device": "cpu,cpu"})
    assert len(mishaps.workers()) == 4, "no epoch was trained twice"
    assert [seed for _, seed in result.runs] == [0, 2]
    for cell in result.manifest.rows[0].cells:
        run = Run(result.path / cell.folder)
        for checkpoint, file in cell.evaluations.items():
            stored = json.loads((run.path / file).read_text())
            again = assess(run.path, "clean,pgd-10", checkpoint=checkpoint, eps="6/255", model=QUICK["model"])
            assert Path(again["stored"]) == run.path / file
            for key in ("accuracy", "eps", "split_chose_checkpoint"):
                assert stored[key] == again[key]


def test_a_device_whose_worker_cannot_start_fails_no_cell(monkeypatch):
    broken = Slot("cuda:7", "cpu", {"PYTHONHOME": os.devnull})
    monkeypatch.setattr("fastcore_at.training.sweeps.sweeping.slots_for", lambda devices: [broken])
    with pytest.raises(FastcoreError, match="No worker could start"):
        fat.sweep("law", out="out", **QUICK)
    assert statuses("out") == ["pending"]


def test_a_real_collapse_is_announced_and_marked_in_the_table(capsys):
    images, labels = mishaps.grid_images()
    np.savez("grid.npz", x_train=images, y_train=labels)
    rippled, plain = "tests.support.mishaps:Rippled", QUICK["model"]
    settings = {key: QUICK[key] for key in QUICK if key != "model"} | {"data": "grid.npz", "lr": 1e-6}
    result = fat.sweep("fgsm-rs", vary={"model": [rippled, plain]}, out="out", **settings)
    assert f"{rippled}, seed 0: Catastrophic overfitting by epoch 1" in capsys.readouterr().err
    lines = list(csv.DictReader(io.StringIO(fat.report("out", format="csv"))))
    assert {line["label"] for line in lines if "collapsed" in str(line)} == {f"fgsm-rs, model={rippled}"}
    assert len({line["label"] for line in lines}) == 2 and "seed 0 collapsed" in result.table()


def test_a_full_disk_fails_the_sweep_in_plain_words():
    line = f"sweep --methods {mishaps.NAME} {' '.join(OPTIONS)} --out out"
    error = command(line, accidents.at_write("sweep.json", 0, accidents.disk_fills())).error
    assert error.startswith("error: out/sweep.json") and "Make room" in error


@pytest.mark.exhaustive
def test_a_sweep_goes_on_after_a_hang_up_two_ctrl_cs_and_a_lack_of_memory():
    line = f"sweep --methods {mishaps.NAME} {' '.join(OPTIONS)} --epochs=6 --out out"
    mishaps.arrange("SIGHUP")
    ending = command(line)
    assert ending.code == -signal.SIGHUP and "Stopped and saved" in ending.said
    twice = accidents.signals(signal.SIGINT, signal.SIGINT)
    ending = command(line, accidents.at_call("fastcore_at.training.sweeps.journal:Journal.note", 0, twice))
    assert ending.code == 130 and "interrupted" in ending.error
    assert not any(map(is_alive, mishaps.workers()))
    mishaps.arrange("memory")
    ending = command(line)
    assert ending.code == 1 and "out of memory. Lower --batch-size" in ending.said
    assert command(line).code == 0 and statuses("out") == ["done"]


def test_a_skipped_file_is_named_once(caplog, capsys):
    for place, (image, label) in enumerate(zip((data := stripes(24)).images, data.labels, strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/{place}.png")
    Path("photos/0/empty.png").touch()
    assert not fat.sweep("fgsm", [0, 1], **QUICK | {"data": "photos", "epochs": 1}).failures
    assert (caplog.text + capsys.readouterr().err).count("Skipped 1 of 25") == 1
