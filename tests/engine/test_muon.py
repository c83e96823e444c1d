import copy

import pytest
import torch
from torch import nn

from fastcore_at.engine.muon import Muon, orthogonalized


@pytest.mark.parametrize("shape", [(3, 8, 40), (2, 40, 8)])
def test_every_direction_gets_about_the_same_length(shape):
    matrices = torch.randn(shape, dtype=torch.float64) * torch.logspace(0, -1, shape[2])
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    lengths = left.mT @ orthogonalized(matrices) @ right.mT
    diagonal = lengths.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(lengths, diagonal.diag_embed())
    assert diagonal.min() > 0.65 and diagonal.max() < 1.25


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_equals_a_step_written_filter_by_filter(layout):
    layers = nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 8, 1), nn.Linear(8, 3)
    model = nn.Sequential(*layers).double().to(memory_format=layout)
    naive = copy.deepcopy(model)
    filters = {p: torch.zeros_like(p) for p in naive.parameters() if p.ndim == 4}
    others = [p for p in naive.parameters() if p.ndim < 4]
    muon = Muon(model.parameters(), 0.1, 0.8, weight_decay=0.01, filter_rate=0.5)
    sgd = torch.optim.SGD(others, 0.1, 0.8, weight_decay=0.01, nesterov=True)
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), naive.parameters(), strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        muon.step()
        sgd.step()
        for weight, velocity in filters.items():
            velocity.mul_(0.8).add_(weight.grad)
            (step,) = orthogonalized((weight.grad + 0.8 * velocity).flatten(1)[None])
            length = weight.data.norm()
            weight.data -= 0.05 * length / min(step.shape) ** 0.5 * step.view(weight.shape)
            weight.data *= length / weight.data.norm()
    torch.testing.assert_close(model.state_dict(), naive.state_dict(), rtol=1e-9, atol=1e-12)


def test_a_filter_with_no_gradient_or_no_length_stays_as_it_is():
    still, blank = nn.Parameter(torch.ones(2, 2, 3, 3)), nn.Parameter(torch.zeros(2, 2, 3, 3))
    still.grad, blank.grad = torch.zeros_like(still), torch.ones_like(blank)
    Muon([still, blank]).step()
    assert still.eq(1).all() and blank.eq(0).all()
