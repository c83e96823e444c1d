import torch
from torch import nn

from fastcore_at.models import evaluating


def test_an_exported_part_does_not_keep_the_rest_in_training_mode():
    x = torch.ones(50, 3)
    exported = torch.export.export(nn.Linear(3, 3), (x,)).module()
    model = nn.Sequential(exported, nn.Dropout())
    with evaluating(model):
        assert torch.equal(model(x), exported(x))
    assert model[1].training
