import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from fastcore_at.methods import METHODS
from tests.support.tiny import stripes


def test_pack_train_and_eval(run):
    assert run("pack set.npz '[red]my set.beton'")[0] == 0
    code, _, said = run(
        "train --method law --ffcv '[red]my set.beton' --model resnet8 --epochs 1 --set regularizer-weight=3"
    )
    assert code == 0
    assert "preset generic, eps 8/255 (linf), augmentation: crop with pad 1, cutout 1" in said
    folder = Path("runs/law-red-my-set-0")
    assert {path.name for path in folder.glob("[!.]*")} == {
        *("config.toml", "metrics.jsonl"),
        *(f"{name}.safetensors" for name in ("best", "last", "resume")),
    }
    code, printed, _ = run(f"eval {folder} --data set.npz --attacks clean,pgd-3 --eps 2/255 --json")
    report = json.loads(printed)
    assert list(report["accuracy"]) == ["clean", "pgd-3"]
    assert (code, report["split"], report["samples"], report["eps"]) == (0, "test", 20, 2 / 255)
    assert re.search(r"\[red\]my set.beton, hold-out split.*\n.*\n +clean +\d", run(f"eval {folder}")[1])


def test_the_headline_command_on_real_cifar(run, outside_data):
    source = shlex.quote(str(outside_data / "beton" / "cifar10_raw.beton"))
    code, _, said = run(f"train --method law --ffcv {source} --model resnet8 --epochs 1")
    assert code == 0
    assert "preset cifar10, eps 8/255 (linf), augmentation: crop with pad 4, flip, cutout 4" in said


def test_methods(run):
    listed = json.loads(run("methods --json")[1])
    assert [method["name"] for method in listed] == list(METHODS)
    assert listed[0]["options"]["regularizer_weight"] == 12
    printed = run("methods")[1]
    assert all(
        f"{method['name']}: " in printed and method["paper"] and method["summary"] for method in listed
    )
    assert "passes:  11 forward, 10 input gradient" in run("methods pgd")[1]


def test_doctor(run, monkeypatch):
    code, printed, _ = run("doctor --image-size 8")
    assert code == 0 and "law step" in printed and "FAILED" not in printed
    monkeypatch.setattr(
        "fastcore_at.methods.base.Method.cross_entropy", lambda self, logits, batch: logits.sum() / 0
    )
    code, printed, _ = run("doctor --image-size 8")
    assert code == 1 and "FAILED" in printed


TRAIN = "train --model resnet8 --epochs 1"


@pytest.mark.parametrize(
    "line, cause",
    [
        (f"{TRAIN} --data set.npz --eps 8", "Did you mean 8/255"),
        (f"{TRAIN} --data set.npz --eps 8/0", "such as 0.03 or 8/255"),
        (f"{TRAIN} --data set.npz --method lwa", "Unknown method 'lwa'. Did you mean law"),
        (f"{TRAIN} --data set.npz --set lamda=3", "Unknown option 'lamda'"),
        (f"{TRAIN} --data set.npz --recipe speedrun --method law", "not an option of law, but of pgd"),
        (f"{TRAIN} --data set.npz --method pgi --norm l2", "its definition fixes it"),
        (f"{TRAIN} --data set.npz --method fgsm --set min_max=true", "need a regularizer"),
        (f"{TRAIN} --data set.npz --method free --set averaging=auto-ema", "auto-ema"),
        (f"{TRAIN} --data set.npz --method slat --set sites=stem", "which has conv1, bn1"),
        (f"{TRAIN} --data set.npz --schedule piecewise", "rising knots"),
        (f"{TRAIN} --data set.npz --recipe speedrun-cpu --set phase_sizes=8", "such as 4/8"),
        (f"{TRAIN} --data set.npz --set epochs", "KEY=VALUE"),
        (f"{TRAIN} --data set.npz --set epochs=3", "given twice"),
        (f"{TRAIN} --data set.npz --set smoothing=0.8", "no larger than the others"),
        (f"{TRAIN} --data set.npz --set mean=0.5", "go together"),
        (f"{TRAIN} --data set.npz --set cutout=16", "below its side"),
        (f"{TRAIN} --data set.npz --set features=nope", "names no module"),
        (f"{TRAIN} --data set.npz --batch-size 0", "at least 1"),
        (f"{TRAIN} --data set.npz --lr nan", "must be a number"),
        (f"{TRAIN} --data set.npz --device cuda:99", "no device"),
        (f"{TRAIN} --data set.npz --preset cifar", "Unknown preset"),
        (f"{TRAIN} --data set.npz --config none.toml", "no such file"),
        (f"{TRAIN} --data set.npz --out set.npz", "needs a folder"),
        (f"{TRAIN} --data set.npz --test-data digits", "shape"),
        (TRAIN, "No data"),
        (f"{TRAIN} --ffcv none.beton", "no such file"),
        (f"{TRAIN} --ffcv cut.beton", "cut"),
        (f"{TRAIN} --ffcv unfinished.beton", "unfinished"),
        (f"{TRAIN} --data negative.npz", "negative"),
        (f"{TRAIN} --data few.npz", "96 images but 90 labels"),
        (f"{TRAIN} --data single.npz", "two classes"),
        (f"{TRAIN} --data normalised.npz", "[0, 1]"),
        ("eval nowhere", "no such run"),
        ("eval .", "holds no best checkpoint"),
        ("eval set.npz", "not a safetensors file"),
        ("eval . --attacks pdg-10", "Unknown attack"),
    ],
)
def test_bad_input_gets_one_short_message_and_leaves_no_run(line, cause, run):
    run("pack set.npz whole.beton")
    whole, data = Path("whole.beton").read_bytes(), stripes()
    Path("cut.beton").write_bytes(whole[:5000])
    Path("unfinished.beton").write_bytes(whole[:16] + bytes(8) + whole[24:])
    for name, labels in {
        "negative": data.labels - 1,
        "few": data.labels[:90],
        "single": data.labels * 0,
    }.items():
        np.savez(name, x_train=data.images, y_train=labels)
    np.savez("normalised", x_train=data.images / 64 - 2, y_train=data.labels)
    message, _, _ = run(line)
    assert message.startswith("error: ") and cause in message and len(message) < 900
    assert not list(Path().glob("runs/*/[!.]*"))
