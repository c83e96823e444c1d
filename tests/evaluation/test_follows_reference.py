"""Our attacks beside the reference code: given the same starts and draws, they visit the same points."""

import pytest
import torch
from torch import nn

from fastcore_at.attacks import Threat, losses, square
from fastcore_at.attacks.apgd import APGD
from fastcore_at.attacks.draws import sample_keys
from fastcore_at.attacks.fab import FAB
from fastcore_at.attacks.oracle import Oracle

theirs = pytest.importorskip("pyautoattack.autoattack")
pytestmark = pytest.mark.reference

THREATS = [Threat(0.1, "linf"), Threat(0.6, "l2")]
each_norm = pytest.mark.parametrize("threat", THREATS, ids=lambda threat: threat.norm)


@pytest.fixture(autouse=True)
def _in_float64(monkeypatch):
    """The reference makes its own tensors in the default dtype, and casts some with float()."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Watched(nn.Module):
    """Smooth, and curved enough that large steps overshoot. It keeps every input."""

    def __init__(self, shape, curve=4.0):
        super().__init__()
        self.hidden, self.head = nn.Linear(torch.Size(shape).numel(), 24), nn.Linear(24, 6)
        self.curve, self.seen = curve, []

    def forward(self, x):
        self.seen.append(x.detach().clone())
        return 4 * self.head(torch.sin(self.curve * self.hidden(x.flatten(1))))

    def taken(self):
        seen, self.seen = self.seen, []
        return torch.stack(seen)


def problem(count, shape, **options):
    """With pixels on the faces of the box. The target is the third likeliest class."""
    model, x = Watched(shape, **options), (torch.rand(count, *shape) * 1.2 - 0.1).clamp(0, 1)
    ranked = model(x).argsort(1, descending=True)
    model.taken()
    return model, x, ranked[:, 0], ranked[:, 2]


def drive(attack, model, x, y, **given):
    slots = attack.begin(x, y, sample_keys(0, torch.arange(len(x))), **given)
    for _ in range(attack.iterations):
        attack.advance(slots, Oracle(model))
    return slots


def assert_same_path(ours, reference):
    torch.testing.assert_close(ours, reference, rtol=0, atol=1e-8)


def settings(threat):
    return {"eps": threat.eps, "norm": threat.norm.capitalize(), "device": "cpu"}


@each_norm
@pytest.mark.parametrize("targeted", [False, True], ids=["ce", "targeted"])
def test_apgd(threat, targeted):
    model, x, y, target = problem(12, (3, 6, 5), curve=12.0)
    start = x + threat.eps / 10 * torch.randn_like(x).clamp(-1, 1)
    reference = (theirs.APGDAttack_targeted if targeted else theirs.APGDAttack)(model, **settings(threat))
    reference.init_hyperparam(x)
    reference.y_target = target
    best, survives, _, _ = reference.attack_single_run(x, y, x_init=start)
    path = model.taken()

    loss = losses.TARGETED_DLR if targeted else losses.CROSS_ENTROPY
    slots = drive(APGD(threat, loss=loss), model, x, y, target=target, start=start)
    assert len(path) == 101
    assert_same_path(model.taken(), path)
    assert_same_path(slots.best, best)
    assert torch.equal(slots.lowest > 0, survives)
    assert len(slots.step_size.unique()) > 1, "the samples must take different turns at the checkpoints"


@each_norm
def test_apgd_starts(threat):
    model, x, y, _ = problem(400, (3, 6, 5))
    reference = theirs.APGDAttack(model, n_iter=1, **settings(threat))
    reference.init_hyperparam(x)
    reference.attack_single_run(x, y)
    ours = APGD(threat).begin(x, y, sample_keys(0, torch.arange(len(x)))).point
    levels = torch.linspace(0.02, 0.98, 25)
    moves = [(start - x).quantile(levels) for start in (ours, model.taken()[0])]
    torch.testing.assert_close(*moves, rtol=0, atol=0.04 * float(moves[1].max()))


@pytest.mark.parametrize("threat", [Threat(0.04, "linf"), Threat(0.3, "l2")], ids=["linf", "l2"])
@pytest.mark.parametrize("curve", [0.05, 4.0], ids=["planes beyond the box", "curved"])
def test_fab(threat, curve):
    model, x, y, target = problem(12, (3, 6, 5), curve=curve)
    reference = theirs.FABAttack_PT(model, targeted=True, **settings(threat))
    reference.target_class = 3
    nearest = reference.attack_single_run(x, y, is_targeted=True)
    # It looks at the clean images twice before it starts.
    path = model.taken()[2:]

    slots = drive(FAB(threat), model, x, y, target=target)
    assert len(path) == 200
    assert_same_path(model.taken(), path)
    distance = (nearest - x).flatten(1).norm(torch.inf if threat.norm == "linf" else 2, dim=1)
    broken = (distance > 0) & (distance <= threat.eps)
    assert torch.equal(slots.lowest <= 0, broken)
    assert curve < 1 or 0 < broken.sum() < len(x)


@pytest.mark.parametrize(
    "threat, shape, queries",
    [(THREATS[0], (3, 20, 24), 4100), (THREATS[1], (3, 17, 17), 520)],
    ids=["linf", "l2"],
)
def test_square(threat, shape, queries, monkeypatch):
    model, x, y, _ = problem(1, shape)
    # Never broken, so that the reference makes every query.
    model.head.bias.data[y] += 100
    drawn, uniform = [], square.uniform
    monkeypatch.setattr(square, "uniform", lambda *given: drawn.append(uniform(*given)) or drawn[-1].clone())
    slots = drive(square.Square(threat, queries), model, x, y)
    path = model.taken()

    # The same numbers, in the order in which the reference asks for them.
    channels = shape[0]
    start = drawn[0][0] if threat.norm == "linf" else drawn[0].view(channels + 1, -1).T.flatten()
    numbers = iter(torch.cat([start, *(query[0].roll(-channels) for query in drawn[1:])]).tolist())
    monkeypatch.setattr(
        torch,
        "rand",
        lambda size: torch.tensor([next(numbers) for _ in range(torch.Size(size).numel())]).view(size),
    )
    reference = theirs.SquareAttack(model, n_queries=queries, resc_schedule=False, **settings(threat))
    reference.init_hyperparam(x)
    _, best = reference.attack_single_run(x, y)
    assert len(path) == queries + 1
    assert_same_path(path, model.taken())
    assert_same_path(slots.best, best)


def test_the_standard_suite_has_the_published_sizes():
    suite, threat = theirs.AutoAttack(None), THREATS[0]
    ours = APGD(threat).steps, APGD(threat).steps, FAB(threat).steps, square.Square(threat).steps
    assert ours == (suite.apgd.n_iter, suite.apgd_targeted.n_iter, suite.fab.n_iter, suite.square.n_queries)
