"""Each example runs as a script, briefly."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.compat.conftest import required
from tests.support.tiny import stripes

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def accuracy(output):
    return float(re.search(r"PGD accuracy: ([\d.]+)%", output)[1])


def test_the_pgd_loops_differ_in_one_import_and_learn_alike(run):
    required("torchattacks")
    before, after = (
        set((EXAMPLES / f"pgd_{name}.py").read_text().split('"""')[2].splitlines())
        for name in ("before", "after")
    )
    assert before ^ after == {"import torchattacks", "from fastcore_at.compat import torchattacks"}
    before, after = accuracy(run("pgd_before", "3")), accuracy(run("pgd_after", "3"))
    assert after > 30 and abs(before - after) < 10


def test_the_kernels_alone(run):
    clean, *attacked = map(float, re.findall(r"\d+\.\d+", run("kernels_alone")))
    assert len(attacked) >= 2 and min(attacked) > clean + 0.5


def test_lightning(run):
    required("lightning")
    assert accuracy(run("with_lightning", "2")) > 40


def test_a_timm_model_on_a_folder(run, tmp_path):
    required("timm")
    data = stripes(24, classes=2)
    for number, (image, label) in enumerate(zip(data.images, data.labels, strict=True)):
        (folder := tmp_path / "photos" / ("dark", "bright")[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    assert re.search("taken for: (dark|bright)", run("timm_folder", "photos", "1", "32"))
    assert (tmp_path / "runs/timm/last.safetensors").exists()
