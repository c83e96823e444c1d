"""What must hold for every attack in the table, whatever the batch, the model and the caller's state."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.attacks import square
from fastcore_at.attacks.oracle import lengths
from tests.attacks.table import NATIVE, TABLE, Problem
from tests.evaluation.support import LinearTask, Wrapped

pytestmark = pytest.mark.usefixtures("brief_square")
each_attack = pytest.mark.parametrize("entry", TABLE, ids=str)
each_seed = pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 8))]
)
# The suites only chain the attacks beside them.
SINGLE = [entry for entry in TABLE if entry.name not in ("aa", "aa-quick", "AutoAttack")]
LABELLED = [entry for entry in SINGLE if entry.norm == "linf" and entry.name != "TPGD"]


def state_of(problem, entry):
    model = problem.model
    tensors = [problem.x, problem.y, *model.parameters(), *([] if entry.trains else model.buffers())]
    return (
        [(t.tolist(), t.stride(), t.requires_grad, t.grad is None or t.grad.tolist()) for t in tensors],
        [entry.trains or module.training for module in model.modules()],
        entry.judges and torch.get_rng_state().tolist(),
    )


def assert_allowed(images, x, eps, norm):
    assert (images.shape, images.dtype, images.requires_grad) == (x.shape, x.dtype, False)
    assert (lengths(images - x, norm) <= eps * (1 + 1e-5) + 1e-6).all()
    # attack_pgd returns a difference, and adding it back rounds.
    assert images.min() >= -1e-7 and images.max() <= 1 + 1e-7


@each_attack
@each_seed
def test_results_are_allowed_true_and_repeatable_and_nothing_else_changes(entry, seed):
    problem = Problem(entry, seed)
    x, y, count = problem.x, problem.y, len(problem.x)
    before, twin, clean = state_of(problem, entry), copy.deepcopy(problem.model), problem.is_right(x)
    images, result = entry(problem.model, x, y, problem.eps, seed)
    assert state_of(problem, entry) == before
    assert_allowed(images, x, problem.eps, entry.norm)
    if entry.judges:
        assert torch.equal((images != x).flatten(1).any(1), clean & ~problem.is_right(images))
    if result:
        right = problem.is_right(images)
        assert torch.equal(result.correct["clean"], clean) and torch.equal(result.correct[entry.name], right)
        assert result.accuracy[entry.name] == 100 * int(right.sum()) / count
        assert result.stages[entry.name][-1].survivors + len(result.examples[entry.name].index) == count
    assert torch.equal(entry(twin, x, y, problem.eps, seed).images, images)
    assert torch.equal(entry(twin, x, y, 0.0, seed).images, x)


@pytest.mark.parametrize("entry", [entry for entry in NATIVE if entry in SINGLE], ids=str)
@each_seed
def test_a_verdict_depends_on_neither_the_slots_nor_the_later_samples(entry, seed):
    """In float64, since a batch's size changes the rounding."""
    problem = Problem(entry, seed, torch.float64)
    model, x, y = problem.model, problem.x, problem.y
    fewer = entry(
        model, x, y, problem.eps, seed, slots=max(len(x) * 9 // 2 if "-t" in entry.name else len(x) // 2, 1)
    )
    longer = entry(model, torch.cat((x, 1 - x)), y.repeat(2), problem.eps, seed)
    assert torch.equal(fewer.result.correct[entry.name], longer.result.correct[entry.name][: len(x)])
    torch.testing.assert_close(fewer.images, longer.images[: len(x)], rtol=0, atol=1e-7)


@each_attack
@each_seed
def test_a_linear_models_robust_accuracy_is_never_undercut_and_is_reached(entry, seed):
    torch.manual_seed(seed)
    choices = (2,) if entry.exact_up_to == 2 else (2, 3, 10)
    classes = choices[(seed + TABLE.index(entry)) % len(choices)]
    task = LinearTask(classes, entry.norm, (1 + seed % 3, 4, 3 + seed % 2), count=15)
    right = task.model(entry(task.model, task.x, task.y, task.eps, seed).images).argmax(1) == task.y
    assert right[task.robust].all()
    # FAB aims a little past the boundary, and the others take only so many steps.
    breakable = task.clean & (task.distance < 0.95 * task.eps)
    assert breakable.any() and task.robust.any()
    assert not (classes <= entry.exact_up_to and right[breakable].any())


@pytest.mark.parametrize("entry", [entry for entry in SINGLE if entry.exact_up_to], ids=str)
def test_classes_masked_with_minus_infinity_hide_no_weakness(entry, caplog):
    task = LinearTask(2, entry.norm, count=15)
    masked = Wrapped(task.model, lambda model, x: nn.functional.pad(model(x), (0, 3), value=-torch.inf))
    right = task.model(entry(masked.eval(), task.x, task.y, task.eps).images).argmax(1) == task.y
    assert not right[task.clean & (task.distance < 0.95 * task.eps)].any() and not caplog.records


@pytest.mark.parametrize("entry", LABELLED, ids=str)
@pytest.mark.parametrize("label", [-1, -100, 2])
def test_a_label_that_is_no_class_is_refused(entry, label):
    task = LinearTask(count=4)
    task.y[1] = label
    with pytest.raises(fat.InputError, match="classes 0 to 1"):
        entry(task.model, task.x, task.y, task.eps)


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


CALLERS = {
    # Any that is not the host's, as set_default_device("cuda") gives. First, so that it builds the tables.
    "default device": lambda: torch.device("meta"),
    "none": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default dtype": default_float64,
}


@pytest.mark.parametrize(
    "entry",
    [
        e
        for e in TABLE
        if e.name in ("pgd-30", "PGD", "attack_pgd", "official", "trades_loss") and e.norm == "l2"
    ]
    + [e for e in TABLE if e.name == "PGD"],
    ids=str,
)
@pytest.mark.parametrize("captured", [False, True], ids=["plain", "captured"])
def test_the_callers_settings_change_no_result(entry, captured, request):
    if captured:
        request.getfixturevalue("graphs")
    torch.manual_seed(0)
    task = LinearTask(3, entry.norm, count=6)
    task.model = nn.Sequential(nn.BatchNorm2d(3), task.model).eval()
    found = {}
    square._schedule.cache_clear(), square._bumps.cache_clear()
    for name, setting in CALLERS.items():
        model = copy.deepcopy(task.model)
        with setting():
            found[name] = entry(model, task.x.clone(), task.y.clone(), task.eps, slots=8).images
    assert [name for name in found if not torch.equal(found[name], found["none"])] == []
