"""trades_loss, mart_loss and attack_pgd, beside plain transcriptions of the originals."""

import pytest
import torch

from benchmarks.stock import originals
from fastcore_at import InputError, compat
from tests.compat.support import assert_same, normalize, on_copies, problem
from tests.compat.test_torchattacks import defaults
from tests.support.tiny import sgd


@pytest.fixture(params=[False, True], ids=["plain", "replayed"])
def _either_way(request):
    if request.param:
        request.getfixturevalue("graphs")


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    "name, options, dropout",
    [
        ("trades_loss", {"beta": 6.0, "step_size": 0.02}, False),
        ("trades_loss", {"beta": 6.0}, True),
        ("trades_loss", {"distance": "l_2", "epsilon": 0.5}, False),
        ("mart_loss", {"step_size": 0.02}, False),
    ],
)
def test_two_training_steps_equal_the_originals(name, options, dropout):
    model, x, y = problem(dropout=dropout)

    def train(package):
        def steps(own):
            optimizer, losses = sgd(own, lr=1e-3), []
            for _ in range(2):
                # The call itself clears the last step's gradients.
                losses.append(getattr(package, name)(own, x, y, optimizer, perturb_steps=3, **options))
                losses[-1].backward()
                optimizer.step()
            assert own.training
            return torch.stack(losses).detach()

        return steps

    assert_same(*on_copies(model, train(compat), train(originals)))
    assert defaults(getattr(compat, name)) == defaults(getattr(originals, name))


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize(
    "norm, eps, options",
    [
        ("l_inf", 0.03, {}),
        ("l_2", 0.5, {}),
        ("l_inf", 0.02, {"early_stop": True}),
        ("l_inf", 0.9, {"early_stop": True}),
        ("l_inf", 0.03, {"mixup": True, "lam": 0.3}),
        ("l_inf", 0.9, {"mixup": True, "lam": 0.8, "early_stop": True}),
    ],
)
def test_attack_pgd_equals_the_original(norm, eps, options, training):
    model, x, _ = problem(normalised=True)
    y = model.train(training)(normalize(x)).argmax(1)
    options = {**options, "y_a": y, "y_b": y.roll(1), "normalize": normalize}
    calls = [
        lambda own, p=p: p.attack_pgd(own, x, y, eps, eps / 3, 4, 2, norm, **options)
        for p in (compat, originals)
    ]
    found, expected = on_copies(model, *calls)
    assert_same(found, expected)
    assert found.abs().max() > 0.01


def test_attack_pgd_leaves_no_gradients_and_reads_normalize_anew(graphs):
    model, x, y = problem()
    spread = torch.ones(3, 1, 1, dtype=x.dtype)
    arguments, options = (x, y, 0.03, 0.01, 2, 1, "l_inf"), {"normalize": lambda x: x / spread}
    for _ in range(2):
        torch.manual_seed(1)
        found = compat.attack_pgd(model, *arguments, **options)
        assert all(weight.grad is None for weight in model.parameters())
        assert_same(found, *on_copies(model, lambda own: originals.attack_pgd(own, *arguments, **options)))
        spread = -spread / 2
    assert graphs.recorded == 1


def pgd(model, x, y, norm="l_inf", **options):
    return compat.attack_pgd(model, x, y, 0.03, 0.01, 1, 1, norm, **options)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m, x, y: compat.trades_loss(m, x, y, sgd(m), distance="l_1"), "'l_inf' or 'l_2'"),
        (lambda m, x, y: compat.mart_loss(m, x, y, sgd(m), distance="l_2"), "Use 'l_inf'"),
        (lambda m, x, y: compat.trades_loss(m, normalize(x), y, sgd(m)), r"lie in \[0, 1\]"),
        (lambda m, x, y: pgd(m, x, y), "normalize=normalize"),
        (lambda m, x, y: pgd(m, x, y, "linf", normalize=None), "'l_inf' or 'l_2'"),
        (lambda m, x, y: pgd(m, x, y, normalize=torch.square), "scale and shift"),
        (lambda m, x, y: pgd(m, x, y, normalize=None, mixup=True), "y_a, y_b and lam"),
        (lambda m, x, y: pgd(m, x, y + 5, normalize=None, early_stop=True), "classes 0 to 4"),
        (lambda m, x, y: compat.set_precision("fp8"), "precision"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call(*problem())
