"""aa-reference."""

import json
import sys
import types

import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.attacks import Threat
from fastcore_at.evaluation import reference
from tests.support.trained import linear_problem


def test_five_classes_score_as_the_closed_form_says_and_nothing_is_disturbed(short_reference):
    model, x, y, robust = linear_problem(0.05)
    model.train()[1].bias.requires_grad_(False)
    generator = torch.get_rng_state()
    with torch.inference_mode():
        result = fat.evaluate(model, x, y, "aa-reference", eps=0.05, batch_size=5, keep_examples=True)
    assert torch.equal(result.correct["aa-reference"], robust)
    assert result.reference == {"package": "pyautoattack", "version": "0.2.0"}
    index, images = result.examples["aa-reference"]
    assert (model(images).argmax(1) != y[index]).all() and (images - x[index]).abs().max() < 0.05 + 1e-6
    assert torch.equal(torch.get_rng_state(), generator) and model.training
    assert [(p.requires_grad, p.grad) for p in model.parameters()] == [(True, None), (False, None)]


@pytest.mark.parametrize("norm, dtype", [("linf", torch.float64), ("l2", torch.float32)])
def test_the_official_package_is_preferred(norm, dtype, short_reference, monkeypatch, tmp_path, capsys):
    class Official(short_reference.AutoAttack):
        """The same attacks behind the official signatures."""

        def __init__(self, model, norm="Linf", eps=0.3, seed=None, verbose=True, version="", device="cuda"):
            super().__init__(model, norm=norm, eps=eps, seed=seed, version=version, device=device)

        def run_standard_evaluation(self, x_orig, y_orig, bs=250):
            print("it logs to the standard output")
            return super().run_standard_evaluation(x_orig, y_orig, batch_size=bs)[0]

    model, x, y, _ = linear_problem(0.05)
    given = model.to(dtype), x.to(dtype), y, Threat(0.05 if norm == "linf" else 0.6, norm), 0, 5
    expected = reference.attack(*given)
    official = types.ModuleType("autoattack")
    monkeypatch.setitem(sys.modules, "autoattack", official)
    assert reference.describe()["package"] == "pyautoattack"

    official.AutoAttack = Official
    (record := tmp_path / "autoattack-0.1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: autoattack\nVersion: 0.1\n")
    (record / "direct_url.json").write_text(json.dumps({"vcs_info": {"commit_id": "a392200"}}))
    monkeypatch.syspath_prepend(tmp_path)
    assert reference.describe() == {"package": "autoattack", "version": "0.1", "commit": "a392200"}
    assert torch.equal(reference.attack(*given), expected) and not torch.equal(expected, given[1])
    printed = capsys.readouterr()
    assert not printed.out and "it logs" in printed.err


def test_with_neither_package_it_says_what_to_install(monkeypatch):
    for name in ("autoattack", "pyautoattack"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(fat.InputError, match=r"pip install .fastcore-at\[reference\]"):
        fat.evaluate(*linear_problem(0.05)[:3], "aa-reference")


@pytest.mark.parametrize(
    "shape, classes, norm, cause",
    [((3, 6, 6), 3, "linf", "4 classes"), ((36,), 5, "linf", "shape"), ((3, 4, 4), 5, "l2", "5 pixels")],
)
def test_what_would_crash_it_is_refused(shape, classes, norm, cause, short_reference):
    x = torch.rand(4, *shape)
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), classes))
    with pytest.raises(fat.InputError, match=cause):
        fat.evaluate(model, x, model(x).argmax(1), "aa-reference", norm=norm)
