import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from rich.console import Console

import fastcore_at as fat
from fastcore_at.cli.scores import Bars
from fastcore_at.evaluation import Progress
from fastcore_at.training.assessment import assess
from fastcore_at.training.folder import write_history
from fastcore_at.training.results import stored_results
from fastcore_at.training.splits import as_tensors
from tests.reporting.support import records, write_sweep
from tests.support.tiny import stripes
from tests.support.trained import linear, linear_problem, trained_on_stripes

THEIRS = "eval theirs.pt --model resnet8 --data held.npz"
HELD = stripes(48, seed=1)


def save_test_set(name, images, labels):
    np.savez(name, x_test=images, y_test=labels)


@pytest.fixture(autouse=True)
def _files(run):
    state = trained_on_stripes().state_dict()
    torch.save({"net": {f"module.{key}": tensor for key, tensor in state.items()}}, "theirs.pt")
    save_test_set("held.npz", HELD.images, HELD.labels)


@pytest.fixture
def linear_files():
    """The options for a linear model, and who is robust."""
    model, x, y, robust = linear_problem(0.05)
    torch.save(model.state_dict(), "linear.pt")
    save_test_set("linear.npz", x.permute(0, 2, 3, 1).numpy(), y.numpy())
    return "eval linear.pt --model tests.support.trained:linear --data linear.npz --eps 0.05", robust


def test_a_wrong_normalization_is_a_message_and_not_a_score(run):
    code, printed, _ = run(f"{THEIRS} --attacks clean")
    assert code == 0 and "as resnet8, with normalization none" in printed and "100.00%" in printed
    message, printed, _ = run(f"{THEIRS} --normalization cifar10 --samples 2")
    assert "but 48 with --normalization none" in message and not printed
    assert len(stored_results(".")) == 1
    report = json.loads(run(f"{THEIRS} --mean 0.5 --std 0.2 --no-check --attacks clean --json")[1])
    assert report["accuracy"]["clean"] < 80 and (report["mean"], report["std"]) == ([0.5], [0.2])


@pytest.mark.parametrize("by_class", [False, True])
def test_some_samples_are_the_first_unless_the_set_is_sorted_by_class(run, by_class):
    order = np.argsort(HELD.labels) if by_class else np.arange(len(HELD))
    labels = HELD.labels[order]
    save_test_set("held.npz", HELD.images[order], labels)
    count = 2 * HELD.num_classes
    run(f"{THEIRS} --attacks pgd-5 --eps 0.9 --samples {count} --save-examples x.safetensors")
    saved = safetensors.torch.load_file("x.safetensors")
    index = saved["pgd-5.index"].numpy()
    assert labels[index].tolist() == saved["pgd-5.labels"].tolist()
    if by_class:
        assert np.bincount(labels[index]).tolist() == [2] * HELD.num_classes
    else:
        assert index.tolist() == list(range(count))


def test_extra_data_never_passes_for_a_test_set(run):
    np.savez("extra.npz", x=HELD.images, y=HELD.labels)
    train = (
        "train --data set.npz --model resnet8 --epochs 1 --extra-data extra.npz --extra-share 0.5 --out run"
    )
    for option in ("--val-data", "--test-data"):
        assert "would flatter" in run(f"{train} {option} held.npz")[0]
    run(train)
    report = json.loads(run("eval run --data held.npz --attacks clean --json")[1])
    assert report["split"] == "train" and "flatter" in report["warnings"][0]


def test_a_run_keeps_each_evaluation_with_how_it_was_made(run):
    fat.train(data="set.npz", model="resnet8", epochs=1, eps=4 / 255, out="run")
    lines = [
        "--attacks clean,pgd-2",
        "--attacks pgd-2,clean --eps 4/255 --batch-size 3",
        "--attacks clean,pgd-2 --checkpoint last",
        "--attacks clean,pgd-2 --restarts 2 --seed 7 --samples 9 --norm l2",
    ]
    reports = [json.loads(run(f"eval run --json {line}")[1]) for line in lines]
    assert stored_results("run") == reports[1:]
    assert len(list(Path("run/evaluations").iterdir())) == 3
    keys = "format_version", "eps", "norm", "restarts", "seed", "samples", "split", "checkpoint"
    assert [reports[3][key] for key in keys] == [1, 0.5, "l2", 2, 7, 9, "test", "run/best.safetensors"]
    assert reports[3]["stages"]["pgd-2"][0]["steps"] == 2 and reports[0]["eps"] == 4 / 255
    assert "states its own normalization" in run("eval run --normalization cifar10")[0]

    Path(reports[3]["stored"]).write_text(json.dumps(reports[3] | {"format_version": 2}))
    with pytest.raises(fat.InputError, match="format version 2"):
        stored_results("run")


def test_the_table_shows_stages_and_intervals_and_names_only_the_full_suite(run, linear_files):
    line, robust = linear_files
    code, printed, said = run(f"{line} --attacks clean,aa-quick")
    assert code == 0 and "AutoAttack" not in printed + said + json.dumps(stored_results("."))
    assert re.search(r"clean +91.67% +\[ 64.6,  98.5\]", printed)
    score = f"{100 * robust.float().mean():.2f}%"
    assert re.search(rf"aa-quick +{score} .* APGD-CE \+ APGD-T\n +apgd-ce .*\n +apgd-t +{score}", printed)
    assert f"aa-quick: apgd-t: {int(robust.sum())} of 12 survive" in said


def test_the_reference_is_named_beside_its_score(run, linear_files, short_reference):
    assert "AutoAttack, pyautoattack 0.2.0" in run(f"{linear_files[0]} --attacks aa-reference")[1]


def test_a_terminal_gets_a_bar_for_each_stage():
    screen = io.StringIO()
    bars = Bars(Console(file=screen, force_terminal=True, width=120))
    with bars.live:
        bars.show(Progress("aa", "apgd-ce", done=9, total=9, survivors=1500, samples=2000))
        bars.show(Progress("aa", "apgd-t", done=1, total=9, survivors=1400, samples=2000))
    assert re.search(r"aa: apgd-ce .*1,500 of 2,000 survive.*\n.*aa: apgd-t .*\(70.00%\)", screen.getvalue())


def test_examples_are_saved_and_are_adversarial(run):
    line = f"{THEIRS} --attacks clean,pgd-3 --eps 0.06 --json --save-examples 'new/my examples.safetensors'"
    assert run(line)[0] == 0
    report, saved = json.loads(run(line)[1]), safetensors.torch.load_file("new/my examples.safetensors")
    images, index, labels = (saved.pop(f"pgd-3.{part}") for part in ("images", "index", "labels"))
    x, y = as_tensors(HELD)
    assert not saved and 0 < len(index) == round(48 * (1 - report["accuracy"]["pgd-3"] / 100))
    assert torch.equal(labels, y[index]) and (images - x[index]).abs().max() < 0.06 + 1e-6
    assert (trained_on_stripes()(images).argmax(1) != labels).all()


def softmax_linear(num_classes):
    return linear(num_classes).append(torch.nn.Softmax(1))


def test_signs_of_masking_stay_with_the_scores(run, linear_files):
    line = f"{linear_files[0]} --model tests.cli.test_eval:softmax_linear --attacks pgd-2"
    assert re.search(r"\nWARNING: .*(softmax|probabilities)", run(line)[1])
    _, printed, said = run(f"{line} --json")
    assert json.loads(printed)["warnings"] and "WARNING" in said


def interrupted(**options):
    """An evaluation that is stopped in its second attack."""

    def stop(now):
        if now.attack == "cw-3" and now.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        assess(**(SETTINGS | options), on_progress=stop)


SETTINGS = {"source": "theirs.pt", "attacks": "pgd-9,cw-3", "model": "resnet8", "data": "held.npz"}
SETTINGS |= {"eps": "0.03", "check": False, "batch_size": 8}


def gradients_taken(monkeypatch, **options):
    """The scores, and the number of backward passes behind it."""
    calls, grad = [], torch.autograd.grad
    with monkeypatch.context() as patch:
        patch.setattr(
            torch.autograd, "grad", lambda *given, **named: calls.append(1) or grad(*given, **named)
        )
        return assess(**(SETTINGS | options))["accuracy"], len(calls)


def test_a_killed_evaluation_resumes_and_no_other_takes_its_progress(monkeypatch):
    state = trained_on_stripes().state_dict()
    torch.save(state | {"linear.bias": state["linear.bias"] + 0.01}, "other.pt")
    save_test_set("other.npz", HELD.images[::-1], HELD.labels[::-1])
    others = [
        {"source": "other.pt"},
        {"data": "other.npz"},
        {"mean": 0, "std": 1.01},
        {"eps": 0.031},
        {"step_size": 0.001},
        {"restarts": 2},
        {"seed": 1},
    ]
    fresh = [gradients_taken(monkeypatch, **options) for options in ({}, *others)]
    interrupted()
    assert [gradients_taken(monkeypatch, **options) for options in others] == fresh[1:]
    accuracy, work = gradients_taken(monkeypatch)
    assert accuracy == fresh[0][0] and work < fresh[0][1] / 2
    assert {path.suffix for path in Path("evaluations").iterdir()} == {".json"}


def test_a_folder_that_cannot_be_written_does_not_cost_the_score(run, caplog):
    Path("evaluations").touch()
    code, printed, _ = run(f"{THEIRS} --attacks clean --json")
    assert (code, json.loads(printed)["stored"]) == (0, None) and "will not be stored" in caplog.text


@pytest.mark.parametrize(
    "line, cause",
    [
        ("eval theirs.pt --data held.npz", "those of resnet8"),
        ("eval theirs.pt --model resnet8", "name the images with --data"),
        (f"{THEIRS} --model wrn-10-1", "does not fit"),
        (f"{THEIRS} --data digits", "cannot take images"),
        (f"{THEIRS} --eps 8", "Did you mean 8/255"),
        (f"{THEIRS} --restarts 0", "at least 1"),
        (f"{THEIRS} --samples -1", "at least 1"),
        (f"{THEIRS} --norm l1", "linf, l2"),
        (f"{THEIRS} --precision fp8", "precision"),
        (f"{THEIRS} --out held.npz", "Cannot write"),
        (f"{THEIRS} --save-examples theirs.pt", "must end in .safetensors"),
        (f"{THEIRS} --save-examples weights.safetensors", "would overwrite"),
        (f"{THEIRS} --save-examples held.npz/found.safetensors", "held.npz"),
        (f"{THEIRS} --save-examples found.safetensors --attacks clean", "no examples"),
    ],
)
def test_bad_input_gets_one_short_message_and_stores_nothing(line, cause, run):
    safetensors.torch.save_file({"weight": torch.ones(1)}, "weights.safetensors")
    message, printed, _ = run(line)
    assert message.startswith("error: ") and cause in message and len(message) < 900
    assert not printed and not list(Path().glob("evaluations/*"))


def test_skewed_classes_get_balanced_scores_too(run):
    keep = (HELD.labels == 0) | (np.arange(48) < 16)
    save_test_set("skewed.npz", HELD.images[keep], HELD.labels[keep])
    trained = fat.train("fgsm", "set.npz", model="resnet8", epochs=1, out="run")
    assert "class-balanced" not in run("eval run --attacks clean")[1] + fat.report(trained)
    printed = run("eval run --attacks clean --data skewed.npz")[1]
    x, y = as_tensors(HELD.take(np.flatnonzero(keep)))
    right = (fat.load(trained)(x).argmax(1) == y).double()
    balanced = 25 * float(sum(right[y == label].mean() for label in range(4)))
    assert balanced != pytest.approx(100 * float(right.mean()))
    assert f"class-balanced {balanced:.2f}%" in printed
    (line,) = records(trained, balanced="True", scored_in_training="False")
    assert float(line["mean"]) == pytest.approx(balanced)


def test_an_unfinished_run_and_a_sweep_are_called_so(run):
    trained = fat.train("fgsm", "set.npz", model="resnet8", epochs=2, out="run")
    assert "unfinished:" not in run("eval run --attacks clean")[1]
    write_history(trained, trained.history[:1])
    assert "unfinished: 1 of 2 epochs" in run("eval run --attacks clean")[1]
    write_sweep(Path("table"), [])
    assert "table is a sweep. Use `fastcore-at report table`" in run("eval table")[0]
