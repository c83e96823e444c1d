"""Help, lists and typos are answered without PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fastcore_at import InputError
from fastcore_at.cli import catalogue, typos
from fastcore_at.cli.cataloguing import catalogue_text
from fastcore_at.methods import METHODS
from fastcore_at.training.presets import PRESETS
from fastcore_at.training.recipes import read_recipe, recipe_names
from fastcore_at.training.settings import resolve

ANSWERS = {
    "--help": "Adversarial training",
    "train -h": "--ffcv",
    "--version": "fastcore-at 0.",
    "train --set epsilon=0.1": "Here that is eps",
    "train --set alpha=2/255": "in units of eps",
    "sweep --methods trades,law --set kl_weight=1": "For law: ",
    "sweep --help": "--vary",
    "methods": "las-awp: ",
    "methods law": "averaging=none|ema|se-ema|auto-ema",
    "methods LAS-AT": "las-at: ",
    "methods --json": '"name": "trades"',
    "methods lwa": "Did you mean law",
    "recipes": "law-table4",
    "recipes law-table4": "method=law",
    "trian": "No such command",
    "train --epohcs 3": "--epochs",
    "train --epochs many": "valid integer",
    "train --method lwa": "Did you mean law",
    "train --set smothing=0.1": "Did you mean smoothing",
    "train --set averaging=emma": "one of none, ema",
    "train --set flip=ture": "true or false",
    "train --set kl_weight=3": "not an option of law, but of trades",
    "train --method pgi --norm l2": "fixes it",
    "train --method mine:Method --schedule cylic": "one of multistep",
    "train --eps 8": "Did you mean 8/255",
    "train --eps 8\\\\255": "such as 0.03",
    "train --model resnet-18": "Unknown model",
    "train --preset cifar-10": "Did you mean cifar10",
    "train --device gpu": "Unknown device",
    "train --recipe speedrn": "Did you mean speedrun",
    "train --recipe law-table4 --set epoch=3": "Did you mean epochs",
    "train --config typo.toml": "Did you mean batch_size",
    "sweep --methods law,trade": "Did you mean trades",
    "sweep --seeds 0,l": "whole number",
    "sweep --vary init=zero,unifrom": "one of zero",
    "sweep --attacks pgd10": "Unknown attack",
    "sweep --device cuda:0,1": "Unknown device",
    "eval run --attacks autoattack": "Unknown attack",
    "eval run --checkpoint final": "one of best, last",
    "eval run --normalization cifar": "one of none, cifar10",
    "report run --format tex": "one of html",
    "export run out.pt2 --checkpoint latest": "one of best, last",
    "pack cifar10 out.beton --split tset": "one of train, test",
    "doctor --device gpu": "Unknown device",
}
ASK = """
import contextlib, io, json, shlex, sys
from fastcore_at.cli import main
answers = {}
for line in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        try:
            main(shlex.split(line))
        except SystemExit as end:
            print(end.code)
    answers[line] = said.getvalue(), sorted({"torch", "numpy"} & sys.modules.keys())
print(json.dumps(answers))
"""


def test_they_come_before_pytorch_loads(tmp_path):
    (tmp_path / "typo.toml").write_text("batchsize = 64")
    asked = subprocess.check_output(
        [sys.executable, "-c", ASK],
        input=json.dumps(list(ANSWERS)),
        text=True,
        cwd=tmp_path,
        env={"PYTHONPATH": str(Path(__file__).parents[2])},
    )
    for line, (said, loaded) in json.loads(asked).items():
        assert ANSWERS[line] in said and not loaded, (line, said, loaded)


def test_the_catalogue_is_current():
    assert catalogue.PATH.read_text() == catalogue_text(), "Run: python -m fastcore_at.cli.cataloguing"


@pytest.mark.parametrize("name", METHODS)
def test_no_default_is_taken_for_a_typo(name):
    for preset in PRESETS:
        settings, method = resolve(METHODS[name], {"method": name}, preset, (3, 32, 32))
        values = vars(settings) | method.options()
        typos.check_training({key: str(value) for key, value in values.items() if value is not None})


def test_no_recipe_is_taken_for_a_typo():
    rows = [row for name in recipe_names() for row in read_recipe(name).rows if not row.missing]
    assert len(rows) > 100
    for row in rows:
        typos.check_training(row.settings)


def test_a_large_eps_is_a_typo_only_in_linf(tmp_path):
    (config := tmp_path / "l2.toml").write_text('norm = "L2"\neps = 3')
    typos.check_training({"config": config, "eps": "2"})
    # The file's eps goes with its norm.
    typos.check_training({"config": config, "norm": "linf"})
    with pytest.raises(InputError, match="2/255"):
        typos.check_training({"config": config, "norm": "linf", "eps": "2"})


def test_an_own_method_is_listed_like_ours(run):
    own, ours = (
        json.loads(run(f"methods {name} --json")[1])[0] for name in ("fastcore_at.methods.law:Law", "law")
    )
    assert own | {"name": "law"} == ours
