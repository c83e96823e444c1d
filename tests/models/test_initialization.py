import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fastcore_at.errors import InputError
from fastcore_at.models import build_model
from fastcore_at.models.initialization import start_as_identity, whiten_stem


def smooth_images():
    return F.interpolate(torch.rand(64, 3, 4, 4), 16, mode="bilinear")


def test_the_stem_gives_uncorrelated_channels_in_pairs_of_opposite_sign():
    model, images = build_model("resnet8", 10), smooth_images()
    whiten_stem(model, images, noise=0.0)
    channels = F.conv2d(images, model.conv1.weight).transpose(0, 1).flatten(1)
    expected = torch.tensor([[1.0, -1], [-1, 1]]).kron(torch.eye(8))
    torch.testing.assert_close(channels.corrcoef(), expected, atol=1e-4, rtol=0)


def test_directions_that_an_attack_would_drown_keep_their_random_filters():
    model, images = build_model("resnet18", 10), smooth_images()
    before = model.conv1.weight.clone()
    whiten_stem(model, images, noise=0.05)
    changed = (model.conv1.weight != before).flatten(1).any(1)
    assert 6 <= changed.sum() < 54
    lengths = model.conv1.weight[changed].flatten(1).norm(dim=1)
    assert (F.conv2d(images, model.conv1.weight[changed]).std((0, 2, 3)) / lengths).min() > 0.05


def test_a_model_with_no_stem_is_refused():
    with pytest.raises(InputError, match="first convolution"):
        whiten_stem(nn.Sequential(nn.Flatten(), nn.Linear(768, 2)), smooth_images(), 0.0)


def test_images_smaller_than_the_stem_are_refused():
    with pytest.raises(InputError, match="no smaller than"):
        whiten_stem(build_model("resnet8", 2), torch.rand(4, 3, 2, 9), 0.0)


def test_dirac_filters_pass_their_input_on_and_spare_the_stem():
    model = build_model("resnet8", 10)
    stem, x = model.conv1.weight.clone(), torch.randn(2, 16, 8, 8)
    start_as_identity(model)
    assert torch.equal(model.conv1.weight, stem)
    torch.testing.assert_close(model.layer1[0].conv1(x), x)
    widened = model.layer2[0].conv1(x)
    torch.testing.assert_close(widened[:, :16], x[:, :, ::2, ::2])
    assert widened[:, 16:].std() > 0.1
