import json

import numpy as np
import pytest
import torch

from benchmarks import made_up
from benchmarks.__main__ import main
from benchmarks.reference_suite import Reference
from benchmarks.targets import evaluation_targets
from fastcore_at.attacks import Threat
from fastcore_at.evaluation.names import STANDARD
from tests.support.trained import linear_problem


def test_both_suites_are_timed_by_stage_and_compared(tmp_path, monkeypatch, capsys, short_reference):
    monkeypatch.chdir(tmp_path)
    model, x, y, robust = linear_problem(0.05)
    torch.save(model.state_dict(), "linear.pt")
    np.savez("set.npz", x_test=x.permute(0, 2, 3, 1).numpy(), y_test=y.numpy())
    line = (
        "--checkpoint linear.pt --model tests.support.trained:linear --data set.npz --eps 0.05 --device cpu"
    )
    assert main(["evaluation", *line.split(), "--reference-samples", "8", "--json", "out.json"]) == 0
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    ours, theirs = result["contenders"]
    for entry, count in ((ours, 12), (theirs, 8)):
        assert [lap["stage"] for lap in entry["stages"]] == ["clean", *STANDARD]
        assert entry["stages"][0]["survivors"] == count - 1
        assert entry["survivors"] == entry["stages"][-1]["survivors"] == robust[:count].sum()
        assert sum(lap["seconds"] for lap in entry["stages"]) == pytest.approx(entry["seconds"], abs=0.05)
    rates = theirs["seconds"] / 8 / theirs["full_batch_gain"], ours["seconds"] / 12
    assert result["speed_up"] == pytest.approx(rates[0] / rates[1])
    assert (result["survive_only_ours"], result["survive_only_reference"]) == (0, 0)
    assert "The reference had fewer images" in capsys.readouterr().out


def test_stage_by_stage_is_the_reference_run_whole(short_reference):
    model, x, y, _ = linear_problem(0.05)
    threat = Threat(0.02)
    *_, (_, alive) = Reference(model, x, 5).run(x, y, threat, 0)
    whole = short_reference.AutoAttack(model, eps=threat.eps, seed=0)
    whole.apgd_targeted.n_target_classes = whole.fab.n_target_classes = 4
    assert torch.equal(alive, whole.run_standard_evaluation(x, y)[1] == y)


def test_made_up_images_fit_the_model(monkeypatch):
    monkeypatch.setattr(made_up, "_STEPS", 4)
    model, x, y = made_up.make("tests.support.tiny:tiny_resnet", 7, torch.device("cpu"))
    assert model(x).shape == (7, 10) and y.shape == (7,) and not model.training
    assert 0 <= x.min() < x.max() <= 1


def test_targets():
    ours = {"samples": 10_000, "start_up_s": 30, "seconds": 160}
    result = {"model": "resnet18", "shape": [3, 32, 32], "contenders": [ours]}
    assert [(t["value"], t["met"]) for t in evaluation_targets(result, on_gpu=True)] == [(190, False)]
    result |= {"speed_up": 3, "shared_samples": 500, "survive_only_ours": 3, "survive_only_reference": 1}
    assert [target["met"] for target in evaluation_targets(result, on_gpu=False)] == [True, False]
    ours["samples"], result["survive_only_ours"] = 500, 2
    assert [target["met"] for target in evaluation_targets(result, on_gpu=True)] == [False, True]
