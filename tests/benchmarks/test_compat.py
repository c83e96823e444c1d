import json

import pytest
import torch
from torch import nn

from benchmarks import compat, made_up
from benchmarks.__main__ import main
from benchmarks.targets import compat_target
from tests.compat.conftest import required


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    def make(name, samples, device):
        model, x = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)), torch.rand(samples, 3, 32, 32)
        return model, x, model(x).argmax(1)

    monkeypatch.setattr(made_up, "make", make)


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_each_stand_in_is_timed_beside_its_original(every, tmp_path, capsys):
    cases = [name for name, case in compat.CASES.items() if every or not case.one_round]
    required("torchattacks"), required("pyautoattack")
    line = f"compat --device cpu --rounds 1 --burst 0 --batch-size 2 --json {tmp_path}/out.json"
    assert main([*line.split(), "--cases", ",".join(cases)]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["name"] for result in results] == cases
    for result in results:
        original, ours = (entry["ms"]["q50"] for entry in result["scopes"][0]["contenders"])
        assert result["targets"][0]["value"] == original / ours
    assert "Original, ms" in capsys.readouterr().out


def test_both_sides_of_the_robustbench_case_give_the_same_accuracies(short_reference):
    model, x, y = made_up.make("", 4, "cpu")
    y[0] = (y[0] + 1) % 10
    for ours in (True, False):
        assert compat._User(ours, model.eval(), x, y).benchmark().tolist() == [0.75, 0]


def test_a_side_that_fails_gets_no_speed_up(monkeypatch, capsys):
    monkeypatch.delattr("benchmarks.stock.originals.mart_loss")
    assert main(["compat", "--device", "cpu", "--cases", "mart_loss", "--rounds", "1", "--burst", "0"]) == 1
    assert "Targets" not in capsys.readouterr().out


def test_the_targets():
    assert [compat_target(3.9, on_gpu)["met"] for on_gpu in (True, False)] == [False, True]
