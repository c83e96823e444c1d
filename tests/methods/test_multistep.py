"""Saturated logits in TRADES and MART, and CAT's lessons."""

import copy

import pytest
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.methods import Batch, Examples, Output, create_method
from fastcore_at.methods.cat import Cat
from tests.support.tiny import assert_same_state, batch, tiny_resnet


@pytest.mark.parametrize("name", ["trades", "mart"])
def test_logits_of_200_give_finite_losses_and_gradients(name):
    """Every pairing of signs, so that clean and attacked outputs are each right, wrong and tied."""
    rows = torch.cartesian_prod(*[torch.tensor([-200.0, 200.0])] * 6).requires_grad_()

    class Saturated:
        def each(self, *images):
            return [Output(logits, None) for logits in rows.chunk(2, 1)]

    x = torch.zeros(len(rows), 1)
    given = Batch(x, torch.zeros(len(rows), dtype=torch.int64), None)
    losses = create_method(name).score(Saturated(), given, Examples(x, None)).losses
    (gradient,) = torch.autograd.grad(losses.sum(), rows)
    assert losses.isfinite().all() and gradient.isfinite().all()
    assert losses.max() > 400 and gradient.abs().max() >= 1


def test_cat_goes_back_to_its_best_and_on_to_the_next_lesson(monkeypatch, graphs):
    model = tiny_resnet()
    optimizer = torch.optim.Adam(model.parameters())
    step = fat.make_step(model, optimizer, "cat", patience=2, pass_mark=0, last_lesson=2)
    right = iter([3, 5, 5, 4, 1, 0, 0, 8, 0, 0, 0])
    monkeypatch.setattr(Cat, "_examine", lambda *_: torch.arange(8) < next(right))

    def snapshot():
        return copy.deepcopy(model.state_dict() | optimizer.state[model.conv1.weight])

    lessons, before, after = [], [], []
    for _ in range(11):
        step(*batch(32))
        before.append(snapshot())
        lessons.append(step.close_epoch([batch()])["lesson"])
        after.append(snapshot())
    assert lessons == [0] * 4 + [1] * 3 + [2] * 4
    for epoch, state in enumerate(after):
        assert_same_state(state, before[{3: 1, 6: 4}.get(epoch, epoch)])
    assert step.captured


def test_cat_stays_in_a_lesson_that_it_has_not_passed():
    model = tiny_resnet()
    step = fat.make_step(model, torch.optim.Adam(model.parameters()), "cat", patience=0)
    for _ in range(2):
        step(*batch(32))
        assert step.close_epoch([batch()])["lesson"] == 0


@pytest.mark.parametrize("lesson, accuracy", [(0, 75), (3, 25)])
def test_cat_is_examined_on_attacked_and_quantised_images(lesson, accuracy):
    """Class 0 is brighter than 0.55. The nearest levels are 8/15 and 9/15, so 17/30 divides them."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
    model.load_state_dict({"1.weight": torch.tensor([[1.0], [0]]), "1.bias": torch.tensor([0, 0.55])})
    step = fat.make_step(model, torch.optim.SGD(model.parameters(), 0), "cat", eps=0.1, first_lesson=lesson)
    x, y = torch.tensor([0.56, 0.58, 0.66, 0.68]).view(4, 1, 1, 1), torch.zeros(4, dtype=torch.int64)
    step(x, y)
    assert step.close_epoch([(x[:3], y[:3]), (x[3:], y[3:])])["lesson_accuracy"] == accuracy


def test_closing_an_epoch_checks_what_it_is_given():
    model = tiny_resnet()
    step, (x, y) = fat.make_step(model, torch.optim.Adam(model.parameters()), "cat"), batch()
    with pytest.raises(fat.InputError, match="No step"):
        step.close_epoch([(x, y)])
    step(x, y)
    for held_out, cause in [([], "held-out"), ([(x * 255, y)], r"\[0, 1\]"), ([(x, y + 4)], "Labels")]:
        with pytest.raises(fat.InputError, match=cause):
            step.close_epoch(held_out)


def test_pgd_is_fgsm_rs_while_it_is_cheap(graphs):
    def weights_after(batches, method, **options):
        torch.manual_seed(0)
        model = tiny_resnet()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = fat.make_step(model, optimizer, method, seed=0, epochs=4, batches_per_epoch=1, **options)
        for _ in range(batches):
            step(*batch())
        return model.conv1.weight

    cheap = {"method": "pgd", "steps": 3, "cheap_until": 0.5}
    assert torch.equal(weights_after(2, **cheap), weights_after(2, "fgsm-rs"))
    assert not torch.equal(weights_after(3, **cheap), weights_after(3, "fgsm-rs"))
