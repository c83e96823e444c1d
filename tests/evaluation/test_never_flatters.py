"""Odd models get their true score or a warning, and running out of memory or disk changes no verdict."""

import errno

import numpy as np
import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at import compat
from fastcore_at.attacks import Threat
from fastcore_at.attacks.apgd import APGD
from fastcore_at.evaluation import oracles
from fastcore_at.evaluation.suites import Plan
from fastcore_at.models.checkpoint import read_tensors, write_tensors
from tests.evaluation.support import LinearTask, Wrapped
from tests.evaluation.test_slots import assert_same_findings, in_float64

ATTACKS = "clean,pgd-20,apgd-ce,square"


def when_wrong(value):
    """A model whose wrong answers are all `value`, on a task whose labels are all 0."""

    def forward(model, x):
        logits = model(x)
        return logits.where(logits.argmax(1, keepdim=True) == 0, value)

    return forward


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_an_answer_that_is_a_tie_or_not_a_number_is_a_break(value, short_square):
    task = LinearTask(count=30)
    first, task.y = task.y == 0, task.y * 0
    result = task.evaluate(ATTACKS, Wrapped(task.model, when_wrong(value)))
    assert torch.equal(result.correct["clean"], task.model(task.x).argmax(1) == 0)
    for name in ("pgd-20", "apgd-ce"):
        assert torch.equal(result.correct[name][first], task.robust[first])
    assert result.accuracy["square"] < result.accuracy["clean"]


def test_a_constant_model_is_right_only_on_its_one_class(short_square):
    task = LinearTask(3, count=20)
    for logits, right in (([1.0, 0, 0], task.y == 0), ([1.0, 1, 0], task.y < 0)):
        model = Wrapped(task.model, lambda model, x, logits=logits: 0 * model(x) + torch.tensor(logits))
        result = task.evaluate(ATTACKS, model)
        assert all(torch.equal(found, right) for found in result.correct.values()) and result.warnings
        suite = compat.AutoAttack(model, verbose=False, device="cpu")
        assert suite.clean_accuracy(task.x, task.y) == int(right.sum()) / 20


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: model(x).softmax(1),
        lambda model, x: (1e4 * model(x)).softmax(1),
        lambda model, x: (1e4 * model(x)).log_softmax(1),
        lambda model, x: (1e4 * model(x)).tanh(),
        lambda model, x: 1e-20 * model(x),
        lambda model, x: 1e30 * model(x),
        lambda model, x: nn.functional.one_hot(model(x).argmax(1), 2),
        lambda model, x: nn.functional.dropout(model(x), 0.5, training=True),
    ],
    ids=["softmax", "sharp softmax", "log-softmax", "tanh", "tiny", "huge", "one-hot", "dropout left on"],
)
def test_a_score_above_the_truth_comes_with_a_warning(forward):
    task = LinearTask(count=30)
    result = task.evaluate("pgd-20,apgd-ce", Wrapped(task.model, forward))
    assert result.warnings or all(torch.equal(right, task.robust) for right in result.correct.values())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: Wrapped(model, lambda model, x: model(x.clamp_(0, 1))),
        lambda model: nn.Sequential(nn.Dropout(0.5), model).train(),
        lambda model: torch.compile(model, backend=lambda *_: pytest.fail("compiled for each batch size")),
        nn.DataParallel,
        torch.jit.script,
    ],
    ids=["clamps in place", "in train mode", "compiled", "parallel", "scripted"],
)
def test_a_wrapped_model_gets_its_true_score(wrap):
    task = LinearTask(count=20)
    result = task.evaluate("pgd-20", wrap(task.model))
    assert torch.equal(result.correct["pgd-20"], task.robust) and not result.warnings


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_recurrent_model_is_attacked_by_its_gradient(device):
    def forward(layer, x):
        logits = layer(x[:, 0] - 0.5)[0][:, -1]
        # As cuDNN would, on a GPU.
        return logits.detach() if torch.backends.cudnn.enabled else logits

    model, x = (
        Wrapped(nn.GRU(4, 3, bias=False, batch_first=True), forward).to(device),
        torch.rand(20, 1, 4, 4, device=device),
    )
    result = fat.evaluate(model, x, model(x).argmax(1), "fgsm", eps=0.5)
    assert result.accuracy["fgsm"] < 50 and not result.warnings and torch.backends.cudnn.enabled


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.uint64, bool])
def test_labels_may_be_integers_of_any_type(dtype):
    task = LinearTask(count=20)
    result = fat.evaluate(task.model, task.x.numpy(), task.y.numpy().astype(dtype), "fgsm", eps=task.eps)
    assert torch.equal(result.correct["fgsm"], task.robust)


def with_room_for(most, error, model, only_gradients=False):
    def forward(model, x):
        if len(x) > most and (x.requires_grad or not only_gradients):
            raise error
        return model(x)

    return Wrapped(model, forward)


@pytest.mark.parametrize(
    "error, only_gradients, captured",
    [
        (torch.OutOfMemoryError("CUDA out of memory."), True, True),
        (torch.OutOfMemoryError("CUDA out of memory."), False, False),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True, False),
    ],
)
def test_the_slots_halve_until_they_fit(error, only_gradients, captured, request, caplog):
    task, options = in_float64(LinearTask(count=40)), {"batch_size": 64, "keep_examples": True}
    expected = task.evaluate("pgd-10", **options)
    if captured:
        request.getfixturevalue("graphs")
    room = 20 if captured else 9
    result = task.evaluate("pgd-10", with_room_for(room, error, task.model, only_gradients), **options)
    assert_same_findings(result, expected)
    assert result.protocol.batch_size == (16 if captured else 8) and "Out of memory" in caplog.text
    assert not result.warnings


def test_running_out_of_memory_is_never_taken_for_a_missing_gradient():
    task = LinearTask()
    error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
    with pytest.raises(RuntimeError, match="allocate memory"):
        task.evaluate("pgd-10", with_room_for(1, error, task.model, only_gradients=True))


def test_a_search_in_16_bits_shrinks_too(monkeypatch):
    task, real = LinearTask(), oracles.Narrow._gradient

    def cramped(oracle, total, point):
        if len(point) > 16:
            raise torch.OutOfMemoryError
        return real(oracle, total, point)

    monkeypatch.setattr(oracles.Narrow, "_gradient", cramped)
    result = task.evaluate("pgd-20", precision="fp16", batch_size=64)
    assert torch.equal(result.correct["pgd-20"], task.robust) and result.protocol.batch_size == 16


def test_a_full_disk_costs_only_the_saved_progress(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("fastcore_at.evaluation.ledger.write_tensors", full)
    task = LinearTask()
    assert torch.equal(task.evaluate("fgsm,pgd-20", resume=tmp_path / "file").correct["pgd-20"], task.robust)
    assert caplog.text.count("No space left") == 1


def test_damaged_progress_is_refused_and_kept(tmp_path):
    task, path = LinearTask(count=20), tmp_path / "progress"
    task.evaluate("fgsm", resume=path, keep_examples=True)
    tensors, facts = read_tensors(path)
    cases = [(tensors, facts | {"records": records}) for records in (3, ["other"])]
    for name, tensor in tensors.items():
        cases.append(({key: tensors[key] for key in tensors if key != name}, facts))
        if name != "logits":
            cases += [(tensors | {name: part}, facts) for part in (tensor[1:], tensor[None], tensor[0])]
        if name.endswith("winner"):
            cases += [(tensors | {name: part}, facts) for part in (tensor + 5, tensor.bfloat16())]
    for case in cases:
        write_tensors(path, *case)
        content = path.read_bytes()
        with pytest.raises(fat.InputError, match="progress is damaged"):
            task.evaluate("fgsm", resume=path, keep_examples=True)
        assert path.read_bytes() == content


def test_attack_pgd_keeps_a_perturbation_that_makes_the_output_nan():
    task = LinearTask(count=30)
    x, y = task.x[chosen := task.clean & (task.y == 0)], task.y[chosen]
    model = Wrapped(task.model, when_wrong(torch.nan))
    delta = compat.attack_pgd(model, x, y, task.eps, task.eps / 4, 20, 2, "l_inf", normalize=None)
    assert torch.equal(model(x + delta).isfinite().all(1), task.robust[chosen])


def test_progress_under_another_halving_rule_is_not_taken_up():
    threat = Threat(0.1)
    labels = [Plan("apgd-ce", APGD(threat, rising_share=share)).label for share in (0.75, 0.5)]
    assert labels == ["apgd-ce 100 1 0 None", "apgd-ce 100 1 0 None 0.5"]
