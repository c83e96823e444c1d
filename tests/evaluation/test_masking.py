import pytest
import torch

from tests.evaluation.support import LinearTask, Wrapped


@pytest.mark.parametrize(
    "forward, sign",
    [
        (lambda model, x: model(x.detach()), "no gradient"),
        (lambda model, x: model(x).detach(), "no gradient"),
        (lambda model, x: model(torch.from_numpy(x.numpy())), "no gradient"),
        (lambda model, x: model((x * 255).round() / 255), "zero or not finite"),
        (lambda model, x: model(x + (x - x.detach()).abs().sqrt()), "zero or not finite"),
        (lambda model, x: model(2 * x.detach() - x), "misleads"),
        (lambda model, x: model(x - x.mean(0) + 0.5), "rest of its batch"),
        (lambda model, x: model(x).softmax(1), "softmax"),
        (lambda model, x: model(x + 0.01 * torch.randn_like(x)), "random"),
    ],
    ids=[
        "input detached",
        "output detached",
        "numpy",
        "rounding",
        "nan gradient",
        "reversed",
        "batch",
        "softmax",
        "noise",
    ],
)
def test_a_masked_gradient_is_reported(forward, sign, caplog):
    task = LinearTask()
    generator = torch.get_rng_state()
    warning = task.evaluate("pgd-3,apgd-ce,fab-t", Wrapped(task.model, forward)).warnings[0]
    assert sign in warning and warning in caplog.text
    assert torch.equal(torch.get_rng_state(), generator)


def test_square_beating_a_misleading_gradient_is_reported(short_square):
    task = LinearTask(shape=(1, 8, 8))
    backwards = Wrapped(task.model, lambda model, x: model(2 * x.detach() - x))
    result = task.evaluate("pgd-10,square", backwards)
    assert result.accuracy["square"] < result.accuracy["pgd-10"]
    assert ["Square broke" in warning for warning in result.to_dict()["warnings"]] == [False, True]
    assert not task.evaluate("pgd-10,square").warnings


def test_a_gradient_that_vanishes_only_away_from_the_images_is_reported():
    task = LinearTask()
    task.x = (task.x * 255).round() / 255
    off_the_grid = Wrapped(
        task.model, lambda model, x: model(x.where((x * 255).round() / 255 == x, x.detach()))
    )
    (warning,) = task.evaluate("pgd-3", off_the_grid).warnings
    assert "withstood an attack" in warning
