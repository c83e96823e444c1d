import shutil

import pytest
import torch

import fastcore_at as fat
from fastcore_at.models.checkpoint import write_tensors
from tests.evaluation.support import LinearTask, Wrapped
from tests.evaluation.test_slots import assert_same_findings, in_float64


def gradient_passes(task):
    sizes = []
    task.model.register_forward_pre_hook(lambda _, args: sizes.extend([len(args[0])] * args[0].requires_grad))
    return sizes


@pytest.mark.parametrize("killed", [False, True], ids=["interrupted", "killed"])
def test_a_resumed_evaluation_equals_an_unbroken_one(killed, tmp_path, monkeypatch):
    task, path, left = in_float64(LinearTask(4, count=30)), tmp_path / "progress", tmp_path / "left"
    options, sizes = {"batch_size": 16, "keep_examples": True}, gradient_passes(task)
    expected, whole = task.evaluate("aa-quick", **options), sum(sizes)

    def stop(progress):
        if progress.stage == "apgd-t" and progress.done > 0.7 * progress.total:
            shutil.copy(path, left)
            raise KeyboardInterrupt
        # From here on, a save is always due.
        if killed and progress.stage == "apgd-t" and progress.done > 0.68 * progress.total:
            monkeypatch.setattr("fastcore_at.evaluation.ledger._SAVING_SECONDS", 0)

    with pytest.raises(KeyboardInterrupt):
        task.evaluate("aa-quick", resume=path, on_progress=stop, **options)
    monkeypatch.undo()
    sizes.clear()
    assert_same_findings(task.evaluate("aa-quick", resume=left if killed else path, **options), expected)
    assert 0 < sum(sizes) < whole / 2


@pytest.mark.parametrize("change", ["eps", "data", "weights", "forward", "step_size"])
def test_progress_of_another_evaluation_is_never_taken_up(change, tmp_path):
    task, path = LinearTask(), tmp_path / "progress"
    model = Wrapped(task.model, lambda model, x: model(x))
    options = {"eps": task.eps / 2} if change == "eps" else {"step_size": 0} if change == "step_size" else {}
    before = task.evaluate("pgd-20", model, resume=path, **options)
    if change == "data":
        task.x, task.y = task.x.flip(0), task.y.flip(0)
    if change == "weights":
        task.model[1].bias.data[0] += 0.03
    if change == "forward":
        model = Wrapped(task.model, lambda model, x: model(x) + torch.tensor([0.03, 0]))
    found, expected = (task.evaluate("pgd-20", model, resume=file).correct["pgd-20"] for file in (path, None))
    assert torch.equal(found, expected) and not torch.equal(found, before.correct["pgd-20"])


def test_another_file_is_refused_and_kept(tmp_path):
    write_tensors(tmp_path / "checkpoint", {}, {})
    (tmp_path / "notes").write_text("mine")
    for path in tmp_path.iterdir():
        content = path.read_bytes()
        with pytest.raises(fat.InputError, match=path.name):
            LinearTask().evaluate("fgsm", resume=path)
        assert path.read_bytes() == content
