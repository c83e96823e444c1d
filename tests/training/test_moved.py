"""A project's folder that was moved whole."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import fastcore_at as fat
from fastcore_at.training.assessment import assess
from tests.support.tiny import stripes


def save(name, count, seed):
    data = stripes(count, seed)
    np.savez(name, x_train=data.images, y_train=data.labels)


@pytest.fixture(params=[None, "val_data", "test_data"])
def moved(request, tmp_path, monkeypatch):
    """The scores before the move, and the file that they are of."""
    (tmp_path / "old/sets").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "old")
    monkeypatch.syspath_prepend("")
    Path("roving.py").write_text("from tests.support.tiny import tiny_resnet as make\n")
    save("sets/train.npz", 48, 0)
    save("sets/held.npz", 12, 1)
    held = {request.param: "sets/held.npz"} if request.param else {}
    fat.train("fgsm", "sets/train.npz", model="roving:make", epochs=1, out="runs/a", **held)
    before = assess("runs/a", "clean")
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    yield before, "sets/held.npz" if held else "sets/train.npz"
    del sys.modules["roving"]


def test_it_evaluates_as_before_but_only_on_the_same_images(moved):
    (before, file), after = moved, assess("runs/a", "clean")
    assert after["data"] == str(Path(file).absolute())
    assert all(after[key] == before[key] for key in ("accuracy", "data_digest", "split"))
    save(file, len(np.load(file)["y_train"]), 2)
    with pytest.raises(fat.InputError, match=r"data has moved.*--data"):
        assess("runs/a", "clean")


@pytest.mark.parametrize("moved", [None], indirect=True)
def test_it_reports_with_its_plots_but_a_copy_of_its_code_is_not_trusted(moved, monkeypatch):
    assert "Attack strength" in fat.report("runs", "html", samples=2)
    monkeypatch.chdir(shutil.copytree(".", "../copy"))
    with pytest.raises(fat.InputError, match="whose file was copied here"):
        fat.load("runs/a")
