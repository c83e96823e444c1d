"""Each accident ends a real command in one clear line, spares the best checkpoint, and can be got over."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fastcore_at as fat
from fastcore_at.errors import InputError, describe
from fastcore_at.models.checkpoint import read_checkpoint
from fastcore_at.training import Run
from tests.support import accidents
from tests.support.accidents import at_call, at_write, disk_fills, signals
from tests.support.children import ROOT, Child, command, succeeds
from tests.support.runs import assert_same_run, assert_tidy
from tests.support.tiny import stripes

MODEL = "--model tests.support.tiny:with_dropout"
OPTIONS = f"--data ../set.npz {MODEL} --epochs 3 --batch-size 8 --precision fp32 --set validations=3"
TRAIN = f"train {OPTIONS} --out run"
EVAL = f"eval ../unbroken/run {MODEL} --attacks clean,pgd-3,cw-3 --eps 1/255 --json --out scores"
RUN, REGULAR = Run(Path("run")), accidents.saves_every_epoch()

STEP = "fastcore_at.engine.engine:Engine._take_step"
VALIDATION = "fastcore_at.training.validation:Validator.score"
LOADING = "fastcore_at.training.job:open_source"
ATTACK = "fastcore_at.evaluation.campaign:Campaign.run"
# An epoch has three steps, and validates twice.
IN_THIRD_EPOCH = 7


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder, data, test = tmp_path_factory.mktemp("failures"), stripes(24), stripes(8, seed=1)
    arrays = {"x_train": data.images, "y_train": data.labels, "x_test": test.images, "y_test": test.labels}
    np.savez(folder / "set.npz", **arrays)
    with pytest.MonkeyPatch.context() as patch:
        (folder / "unbroken").mkdir()
        patch.chdir(folder / "unbroken")
        succeeds(TRAIN)
    return Run(folder / "unbroken" / "run")


@pytest.fixture(autouse=True)
def _beside_it(unbroken, tmp_path, monkeypatch):
    (own := unbroken.path.parents[1] / tmp_path.name).mkdir()
    monkeypatch.chdir(own)


def assert_recovers(unbroken):
    if RUN.tensors_path("best").exists():
        assert all(
            tensor.isfinite().all() for tensor in read_checkpoint(RUN.tensors_path("best"))[0].values()
        )
    said = succeeds(TRAIN).said
    assert_same_run(RUN, unbroken)
    assert_tidy(RUN)
    return said


def stop_half_way():
    assert command(TRAIN, at_call(STEP, 4, signals(signal.SIGTERM))).code == -signal.SIGTERM


def hidden_files():
    return [path for path in Path().rglob(".*") if not path.name.endswith(".lock")]


@pytest.mark.parametrize(
    "name, version", [("config.toml", 0), ("metrics.jsonl", 3), ("best", 0), ("last", 2), ("resume", 1)]
)
def test_a_full_disk_in_training(name, version, unbroken):
    error = command(TRAIN, REGULAR, at_write(name, version, disk_fills())).error
    assert error.startswith(f"error: run/{name}") and "Make room" in error
    assert not hidden_files()
    assert_recovers(unbroken)


def test_a_full_disk_under_tensorboard(unbroken):
    pytest.importorskip("tensorboard")
    filled = at_call("fastcore_at.training.board:Board.add", 1, disk_fills())
    error = command(f"{TRAIN} --set tensorboard=true", filled).error
    assert "Make room" in error
    succeeds(f"{TRAIN} --set tensorboard=true")
    assert_same_run(RUN, unbroken)


@pytest.mark.parametrize(
    "line, name",
    [
        (EVAL, ".progress"),
        (EVAL, ".json"),
        (f"{EVAL} --save-examples found.safetensors", "found"),
        (f"export ../unbroken/run {MODEL} model.pt2", "model.pt2"),
        ("report ../unbroken --out table.md", "table.md"),
        ("pack ../set.npz set.beton", "set.beton"),
        ("pack ../set.npz set.beton", "set.beton.json"),
    ],
)
def test_a_full_disk_or_a_kill_in_other_commands_leaves_nothing_behind(line, name):
    ending = command(line, at_write(name, 0, disk_fills()))
    assert name.removesuffix(".json") in ending.said and "Make room" in ending.error
    assert name != ".json" or "could not be stored: clean " in ending.said
    assert not list(Path().rglob("*.partial"))
    if not line.startswith("export"):
        assert command(line, at_write(name, 0, accidents.killed_after(20))).code == -signal.SIGKILL
        assert list(Path().rglob("*.partial"))
    succeeds(line)
    assert not hidden_files()


def test_a_read_only_folder_stops_training_but_not_eval_or_report(unbroken):
    stop_half_way()
    for path in (*RUN.path.iterdir(), RUN.path):
        path.chmod(0o555)
    user = accidents.without_privileges()
    assert "Permission denied. Change its permissions" in command(TRAIN, user).error
    assert "run/set.beton: Permission denied" in command("pack ../set.npz run/set.beton", user).error
    scored = succeeds(f"eval run {MODEL} --json", user)
    assert json.loads(scored.printed)["stored"] is None and "will not be stored" in scored.said
    assert "unfinished" in succeeds("report run", user).printed
    for path in (RUN.path, *RUN.path.iterdir()):
        path.chmod(0o755)
    RUN.tensors_path("best").chmod(0)
    assert "best.safetensors: Permission denied" in command(f"eval run {MODEL}", user).error
    RUN.tensors_path("best").chmod(0o644)
    assert "resuming" in assert_recovers(unbroken)


def cut(content):
    return content[: len(content) * 2 // 3]


def flipped(content):
    return content[:-5] + bytes([content[-5] ^ 1]) + content[-4:]


@pytest.mark.parametrize(
    "name, damage",
    [("resume.safetensors", cut), ("resume.safetensors", flipped), ("config.toml", cut)],
)
def test_a_damaged_file_is_named_and_once_it_is_deleted_the_run_goes_on(name, damage, unbroken):
    stop_half_way()
    path, best = RUN.path / name, RUN.tensors_path("best").read_bytes()
    path.write_bytes(damage(path.read_bytes()))
    error = command(TRAIN).error
    assert error.startswith(f"error: run/{name} is") and "delete it" in error
    assert RUN.tensors_path("best").read_bytes() == best
    path.unlink()
    assert ("resuming" in assert_recovers(unbroken)) == (name == "config.toml")
    assert RUN.config | {"data": ""} == unbroken.config | {"data": ""}


@pytest.mark.parametrize("finished", [False, True])
def test_the_log_and_the_last_checkpoint_are_restored_unasked(finished, unbroken):
    succeeds(TRAIN) if finished else stop_half_way()
    for path, damage in ((RUN.metrics_path, cut), (RUN.tensors_path("last"), flipped)):
        path.write_bytes(damage(path.read_bytes()))
    assert "last.safetensors is damaged" in command(f"eval run {MODEL} --checkpoint last").error
    assert "metrics.jsonl is not a run's log" in succeeds("report run").printed.replace("\\", "")
    assert_recovers(unbroken)


def test_a_damaged_best_checkpoint_stops_the_run_and_a_missing_one_is_announced():
    stop_half_way()
    (best := RUN.tensors_path("best")).write_bytes(flipped(best.read_bytes()))
    assert "best.safetensors is damaged" in command(TRAIN).error
    best.unlink()
    assert "only later epochs compete" in succeeds(TRAIN).said


@pytest.mark.parametrize("deleted", ["metrics.jsonl", "last.safetensors", "best.safetensors"])
def test_a_finished_run_that_lost_files_is_not_trained_over(deleted):
    succeeds(TRAIN)
    for name in ("resume.safetensors", deleted):
        (RUN.path / name).unlink()
    assert "already finished" in succeeds(TRAIN, at_call(STEP, 0, accidents.raises(AssertionError()))).said


def test_a_second_run_on_the_folder_is_refused_while_the_first_goes_on(unbroken):
    os.mkfifo("gate")
    first = Child(TRAIN, at_call(STEP, 4, Path("gate").read_bytes))
    with Path("gate").open("wb"):
        assert "Another process is training in run" in command(TRAIN).error
    assert first.wait().code == 0
    assert_same_run(RUN, unbroken)


def test_a_nan_half_way_replaces_nothing(unbroken):
    error = command(f"{TRAIN} --set save_every=0", accidents.weight_turns_nan(IN_THIRD_EPOCH)).error
    assert "non-finite by step 8" in error and "--lr" in error
    assert "resuming run at step 7" in assert_recovers(unbroken)


@pytest.mark.parametrize(
    "accident",
    [
        accidents.raises(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")),
        accidents.allocates_too_much("torch"),
        accidents.allocates_too_much("python"),
    ],
    ids=["gpu", "cpu", "python"],
)
def test_running_out_of_memory_names_the_setting_to_lower(accident, unbroken):
    for place, count, setting in (
        (LOADING, 0, "--loader torch"),
        (STEP, 4, "Lower --batch-size"),
        (VALIDATION, 2, "val_samples"),
    ):
        error = command(TRAIN, at_call(place, count, accident)).error
        assert error.startswith("error: out of memory") and setting in error
    assert "Out of memory. Going on with" in command(EVAL, at_call(ATTACK, 0, accident)).said
    assert "Lower --batch-size, or --samples" in command(EVAL, at_call(ATTACK, None, accident)).error
    assert_recovers(unbroken)


@pytest.mark.parametrize("place, count", [(STEP, 0), (STEP, 2), (VALIDATION, 0)])
def test_a_folder_in_which_nothing_was_saved_takes_other_settings(place, count, unbroken):
    larger = TRAIN.replace("--batch-size 8", "--batch-size 6 --set val_samples=1")
    assert "memory" in command(larger, at_call(place, count, accidents.raises(MemoryError()))).error
    assert_recovers(unbroken)


def test_python_gets_the_original_error_with_the_advice_as_a_note(monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("fastcore_at.engine.engine.Engine._take_step", too_large)
    with pytest.raises(torch.OutOfMemoryError, match="Lower --batch-size"):
        fat.train(data="../set.npz", model="resnet8", out="run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_first(number, unbroken):
    for moment, step in (
        (at_call(STEP, 1, signals(number)), 2),
        (at_call(VALIDATION, 1, signals(number)), 3),
        (at_write("resume", 0, signals(number)), 4),
    ):
        ending = command(TRAIN, moment)
        assert ending.code == (130 if number == signal.SIGINT else -number)
        assert f"Stopped and saved at step {step}" in ending.said and "Traceback" not in ending.said
        assert ending.said.count("The same command") == 1
    assert "resuming run at step 4" in assert_recovers(unbroken)


def test_ctrl_c_during_start_up_or_twice_stops_at_once(unbroken):
    twice = signals(signal.SIGINT, signal.SIGINT)
    for moment in (
        at_call(LOADING, 0, signals(signal.SIGINT)),
        at_call(LOADING, 0, accidents.garbles_a_ctrl_c()),
        at_call(STEP, 4, twice),
        at_call("os:fsync", 3, twice),
    ):
        ending = command(TRAIN, moment)
        assert ending.code == 130 and "interrupted" in ending.error and "saved at" not in ending.said
        assert not hidden_files()
    assert_recovers(unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_in_eval_keeps_its_progress(number):
    ending = command(EVAL, at_call(ATTACK, 1, signals(number)))
    assert ending.code == (130 if number == signal.SIGINT else -number)
    assert "The same command goes on" in ending.said and "Traceback" not in ending.said
    resumed, fresh = succeeds(EVAL), succeeds(EVAL)
    assert "Resuming from" in resumed.said and "Resuming" not in fresh.said
    assert json.loads(resumed.printed)["accuracy"] == json.loads(fresh.printed)["accuracy"]


@pytest.mark.parametrize("target", ["pipe", "terminal", "/dev/full"])
def test_work_outlasts_its_output(target, unbroken):
    assert command(TRAIN, at_call(STEP, 1, accidents.output_to(2, target))).code == 0
    assert_same_run(RUN, unbroken)
    ending = command(EVAL, accidents.output_to(1, target))
    assert ending.code != 0 and "Traceback" not in ending.said
    assert list(Path("scores").glob("*.json"))


@pytest.mark.exhaustive
def test_a_rank_that_dies_under_torchrun():
    Path("unlucky.py").write_text(
        "import os, signal, sys\nfrom fastcore_at.cli import main\nfrom tests.support.accidents import *\n"
        "if os.environ['RANK'] == os.environ['DYING']:\n"
        f"    at_call({STEP!r}, {IN_THIRD_EPOCH}, signals(signal.SIGKILL))()\nmain()\n"
    )

    def torchrun(line, dying):
        start = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
        start += ["--local-addr", "127.0.0.1", "--redirects", "2", "--log-dir", f"logs-{dying}", "unlucky.py"]
        own = {
            "PYTHONPATH": str(ROOT),
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "DYING": dying,
        }
        return subprocess.run([*start, *line.split()], env=os.environ | own, timeout=300).returncode

    assert torchrun(TRAIN, "1") != 0
    said = next(Path("logs-1").glob("**/0/stderr.log")).read_text()
    assert "error: Another rank has died" in said and "Traceback" not in said
    assert torchrun(TRAIN, "none") == torchrun(f"train {OPTIONS} --out whole", "none") == 0
    assert_same_run(RUN, Run(Path("whole")))


def wrapped(cause):
    try:
        raise InputError(f"set.beton: {cause}") from cause
    except InputError as error:
        return error


@pytest.mark.parametrize(
    "error, words",
    [
        (OSError(errno.ENOSPC, "No space left", "a"), "a: No space left. Make room"),
        (OSError(errno.EROFS, "Read-only", "a"), "a: Read-only. Change its permissions"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "out of memory"),
        (wrapped(MemoryError()), "out of memory"),
        (wrapped(KeyboardInterrupt()), "interrupted"),
        (RuntimeError("shapes cannot be multiplied"), None),
        (KeyError("out of memory"), None),
    ],
)
def test_only_what_a_user_can_act_on_is_described(error, words):
    assert describe(error) is None if words is None else describe(error).startswith(words)
