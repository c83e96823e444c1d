"""Which edits to the user's files make another run."""

import importlib
import sys
from pathlib import Path

import pytest

import fastcore_at as fat
from fastcore_at.training.config_file import write_config
from fastcore_at.training.identity import _digest, code_digest

FILES = {
    "mine": """
import argparse, functools, torch
import parts
from parts import penalty, Scaler, WEIGHTS

scale, kind, default, calls = 1.5, "soft", 2.5, []
args = argparse.Namespace(beta=3.5, out="here")
ACTIVATION = torch.nn.ReLU
halve = functools.partial(parts.divide, by=4.5)
criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.125)

class Mine:
    power = 5.5

    def loss(self, x, shift=default):
        from late import tardy
        calls.append(x)
        x = penalty(x) + Scaler()(x) + WEIGHTS[0] + parts.table["a"] + tardy()
        return criterion(halve(ACTIVATION()(x))) * scale * args.beta, kind

# A comment.
epochs = 10
""",
    "parts": """
import functools, torch
WEIGHTS, table, inner, unused = torch.tensor([6.5]), {"a": (7.5,)}, 8.5, 20

def penalty(x):
    return x * inner + 9.5

@functools.cache
def divide(x, by):
    return x / by + 10.5

def spare():
    return 30

class Scaler:
    def __call__(self, x):
        return x * 11.5
""",
    "late": "def tardy():\n    return 12.5\n",
}


@pytest.fixture
def write(workdir, monkeypatch):
    """Writes the modules afresh, with one piece of text replaced."""
    monkeypatch.syspath_prepend(workdir)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = set()

    def write(files, old="", new=""):
        assert any(old in text for text in files.values())
        for name, text in files.items():
            Path(f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
            written.add(name)
        importlib.invalidate_caches()

    yield write
    for name in written:
        sys.modules.pop(name, None)


def digest_after(write, *change):
    write(FILES, *change)
    return code_digest([importlib.import_module("mine").Mine])


@pytest.mark.parametrize(
    "old", [*(f" {n}.5" for n in (1, 2, 5, 8, 9, 10, 11, 12)), "=3.5", "=4.5", "6.5", "7.5"]
)
def test_a_number_that_the_code_reaches_counts(old, write):
    assert digest_after(write) != digest_after(write, old, old + "1")


@pytest.mark.parametrize("change", [("soft", "softer"), ("nn.ReLU", "nn.Sigmoid"), ("0.125", "0.25")])
def test_other_constants_count(change, write):
    assert digest_after(write) != digest_after(write, *change)


@pytest.mark.parametrize(
    "change",
    [
        ("A comment", "Another"),
        ("= 10", "= 100"),
        ("here", "there"),
        (", 20", ", 200"),
        ("30", "300"),
        ("[]", "[1]"),
    ],
)
def test_the_rest_of_the_files_does_not(change, write):
    assert digest_after(write) == digest_after(write, *change)


def test_code_within_one_file_keeps_the_hash_that_stored_runs_have(write):
    helper, loss = "def helper():\n    return BETA\n", "    def loss(self):\n        return relu(helper())\n"
    imports = "from torch.nn.functional import relu\nfrom fastcore_at.methods import Method\n"
    write({"mine": f"{imports}BETA = 6\n{helper}class Mine(Method):\n    beta: float = 2\n{loss}"})
    assert code_digest([importlib.import_module("mine").Mine]) == _digest([loss, helper, "BETA = 6"])


def test_a_models_factory_counts_unless_the_run_is_older_than_its_hash(write, train):
    layers = "nn.Flatten(), nn.Dropout(0.5), nn.Linear(192, num_classes)"
    files = {"mine": f"from torch import nn\ndef make(num_classes):\n    return nn.Sequential({layers})\n"}
    write(files)
    run = train(method="fgsm", model="mine:make")
    write(files, "0.5", "0.25")
    with pytest.raises(fat.InputError, match="the content of factory"):
        train(method="fgsm", model="mine:make")
    write(files)
    config = run.config
    identity = {key: value for key, value in config.pop("identity").items() if key != "factory"}
    write_config(run.config_path, config, identity)
    assert len(train(method="fgsm", model="mine:make").history) == 2
