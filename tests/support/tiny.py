"""Small models and data."""

import numpy as np
import torch
from torch import nn

from fastcore_at.loaders import ImageSet
from fastcore_at.methods import METHODS
from fastcore_at.models.resnet import BasicBlock, ResNet


def tiny_resnet(num_classes=4):
    return ResNet(BasicBlock, 4, (4, 8), (1, 1), num_classes)


def with_dropout(num_classes=4):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Dropout(0.3), nn.Linear(16, num_classes))


def sgd(model, **options):
    return torch.optim.SGD(
        model.parameters(), **{"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4, **options}
    )


def batch(size=8, dtype=torch.float32, device="cpu"):
    """Some pixels lie on the faces of the box."""
    x = (torch.rand(size, 3, 8, 8, dtype=dtype) * 1.2 - 0.1).clamp(0, 1)
    return x.to(device), torch.randint(4, (size,)).to(device)


def stripes(count=96, seed=0, classes=4):
    """A learnable set: the class is the brightness of one channel's top half."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    images = random.integers(0, 60, (count, 8, 8, 3))
    images[:, :4, :, 0] += (labels * (190 // (classes - 1)))[:, None, None]
    return ImageSet(images.astype(np.uint8), labels)


def gentle(method):
    """law-paper divides by a sum over pixels, so its published weight overwhelms 8x8 images."""
    return {"regularizer_weight": 0.002} if method == "law-paper" else {}


def quick(method):
    """Options under which a method runs all its parts cheaply."""
    offered = METHODS[method].option_types()
    cheap = {
        "replays": 2,
        "first_lesson": 2,
        "last_lesson": 3,
        "steps_range": (1, 3),
        "ahead_attack": "pgd-1",
    }
    cheap |= {"strategy_model": "tests.support.tiny:tiny_resnet", "strategy_every": 3}
    if "steps" in offered and METHODS[method].steps > 2:
        cheap["steps"] = 2
    return {key: value for key, value in cheap.items() if key in offered}


def assert_same_state(first, second, tolerance=0.0):
    assert first.keys() == second.keys()
    for key in first:
        torch.testing.assert_close(
            first[key], second[key], rtol=tolerance, atol=tolerance, msg=lambda m, k=key: f"{k}: {m}"
        )
