"""The sorted attack gives what a masked loop does, at about the cost of its mean step count."""

import contextlib

import pytest
import torch
from torch.nn import functional as F

from fastcore_at.attacks import Threat
from fastcore_at.attacks.sorted import Plan, sorted_climb
from fastcore_at.engine import fusion
from fastcore_at.engine.loops import prefix_sizes, schedule
from fastcore_at.engine.network import ModelNetwork
from tests.methods.support import images, undecided_resnet


def masked_loop(model, norm, x, y, point, plan):
    eps, size, steps = (values.view(-1, 1, 1, 1) for values in (plan.eps, plan.size, plan.steps))
    for step in range(plan.most):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(point), y), point)
        if norm == "linf":
            delta = (point + size * gradient.sign() - x).clamp(-eps, eps)
        else:
            delta = point + size * gradient / gradient.flatten(1).norm(dim=1).view_as(eps) - x
            delta = delta * (eps / delta.flatten(1).norm(dim=1).view_as(eps)).clamp(max=1)
        point = torch.where(step < steps, (x + delta).clamp(0, 1), point)
    return point.detach()


@pytest.mark.parametrize("layout, fused", [(torch.contiguous_format, False), (torch.channels_last, True)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("count, fewest, most", [(22, 0, 6), (22, 2, 5), (5, 3, 3), (1, 1, 4)])
def test_it_equals_the_masked_loop(count, fewest, most, norm, layout, fused):
    model, y = undecided_resnet().double(), torch.randint(4, (count,))
    x = images(count, dtype=torch.float64).contiguous(memory_format=layout)
    eps, size = torch.rand(2, count, dtype=torch.float64) * (0.05 if norm == "linf" else 0.5)
    plan = Plan(eps, size / 2, torch.randint(fewest, most + 1, (count,)), fewest, most)
    # Outside some of the balls, as LAS's is.
    start = (x + torch.randn_like(x) * 0.03 * (plan.steps > 0).view(-1, 1, 1, 1)).clamp(0, 1)
    network, given = ModelNetwork(model, torch.float64), start.clone()
    with fusion.forced() if fused else contextlib.nullcontext(), network.step():
        point, logits = sorted_climb(network, Threat(0.1, norm), F.one_hot(y, 4).double(), x, given, plan)
    torch.testing.assert_close(point, masked_loop(model.eval(), norm, x, y, start, plan), rtol=0, atol=1e-12)
    torch.testing.assert_close(logits, model(start), rtol=0, atol=1e-12)
    assert point.is_contiguous(memory_format=layout) and torch.equal(given, start)


def test_it_passes_over_few_finished_samples():
    model, seen, x = undecided_resnet(), [], images(128)
    model.register_forward_hook(lambda _, args, out: seen.append(len(out)))
    plan = Plan(torch.full((128,), 0.03), torch.full((128,), 0.01), torch.randint(3, 15, (128,)), 3, 14)
    sorted_climb(ModelNetwork(model, x.dtype), Threat(0.03), torch.full((128, 4), 0.25), x, x, plan)
    assert plan.steps.sum() <= sum(seen) <= 1.15 * plan.steps.sum()


def test_there_are_few_sizes_and_a_short_batch_shares_them():
    assert all(len(prefix_sizes(size)) <= 8 and prefix_sizes(size)[-1] == size for size in range(1, 1100))
    assert set(prefix_sizes(104)) - set(prefix_sizes(128)) == {104}
    assert schedule([104, 97, 96, 17, 1, 0], 104) == [104, 104, 96, 32, 16]
