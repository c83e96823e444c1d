"""What users stored opens whole in every later release. Never write `version_1/` again: migrate it.

It holds a LAW run on made-up stripes that SIGTERM stopped in its fifth epoch, one evaluation, and its data.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fastcore_at as fat
from fastcore_at.loaders import read_source
from fastcore_at.models.checkpoint import read_tensors
from fastcore_at.training import Run
from fastcore_at.training.assessment import assess
from fastcore_at.training.results import stored_results
from fastcore_at.training.state import State
from tests.support.tiny import assert_same_state, stripes

STORED = Path(__file__).parent / "version_1"
MOVED = {"data": "stripes.beton", "test_data": "stripes-test.beton", "out": "run"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(STORED / "data.tar.xz") as archive:
        for member in archive:
            Path(member.name).write_bytes(archive.extractfile(member).read())
    return Run(Path(shutil.copytree(STORED / "run", "run")))


def test_it_opens(run):
    assert (run.config["method"], run.config["eps"], run.config["epochs"]) == ("law", 8 / 255, 6)
    assert [row["epoch"] for row in run.history] == [1, 2, 3, 4]
    assert (run.best.epoch, run.best.weights, run.best.validation["pgd-10"]) == (3, "live", 75)
    assert "4 of 6 epochs" in fat.report(run)
    data, made = read_source("stripes-test.beton"), stripes(40, seed=1)
    assert np.array_equal(data.images, made.images) and np.array_equal(data.labels, made.labels)
    x = torch.from_numpy(made.images).permute(0, 3, 1, 2) / 255
    assert (fat.load(run)(x).argmax(1).numpy() == made.labels).sum() == 32


def test_it_evaluates_as_it_did(run):
    (then,) = stored_results(run)
    now = assess(run, "clean,fgsm,pgd-10", data="stripes-test.beton", precision="fp32", device="cpu")
    assert now["accuracy"] == then["accuracy"] == {"clean": 80, "fgsm": 75, "pgd-10": 75}
    assert all(now[key] == then[key] for key in ("weights_digest", "code_digest", "data_digest"))


def test_it_resumes_with_all_of_its_state(run, monkeypatch):
    restore, rows = State.restore, run.history

    def restore_and_copy(self, path):
        restore(self, path)
        self.save(Path("restored.safetensors"))

    monkeypatch.setattr(State, "restore", restore_and_copy)
    fat.train(config=run.config_path, **MOVED)
    stored, restored = (
        read_tensors(path)[0] for path in (STORED / "run/resume.safetensors", Path("restored.safetensors"))
    )
    assert_same_state({key: restored[key] for key in stored}, stored)
    assert run.history[:4] == rows and run.last.epoch == 6
    # Those of the unbroken run. Another CPU rounds otherwise.
    assert [row["train"]["loss"] for row in run.history[4:]] == pytest.approx([1.1751, 1.1771], abs=0.02)
