"""Hands the product's random numbers to a transcription, and makes models that an attack can fool."""

import collections
import math

import torch

from fastcore_at.attacks.noise import Noise
from fastcore_at.models.resnet import BasicBlock, ResNet

SHAPE = (3, 6, 8)


class Draws:
    """Every draw of the product's, at unit scale. Each kind is handed out in the order it was made."""

    def __init__(self, monkeypatch):
        self._queues, self.orders = collections.defaultdict(list), []
        around = Noise.around

        def recording(noise, x, kind, scale, box=True):
            twin = Noise(noise.key, noise._streams)
            self._queues[kind] += around(twin, torch.zeros_like(x), kind, 1.0, False).flatten().tolist()
            return around(noise, x, kind, scale, box)

        monkeypatch.setattr(Noise, "around", recording)

    def _take(self, kind, shape):
        queue, count = self._queues[kind], math.prod(shape)
        values, queue[:count] = queue[:count], []
        return torch.tensor(values, dtype=torch.float64).view(shape)

    def signs(self, shape):
        return self._take("bernoulli", shape)

    def normal(self, shape):
        return self._take("normal", shape)

    def uniform(self, shape):
        return self._take("uniform", shape)

    def unit(self, shape):
        return (self.uniform(shape) + 1) / 2

    def by_sample(self, rows, epoch):
        """The product draws a sample's reset when the epoch reaches it."""
        return rows[self.orders[epoch].argsort()]

    def unused(self):
        return sum(map(len, self._queues.values()))


def undecided_resnet(classes=4, channels=3):
    """With no class favoured and a steep head, a small change in an attack changes its result."""
    model = ResNet(BasicBlock, 4, (4, 8), (1, 1), classes, channels)
    with torch.no_grad():
        model.linear.weight -= model.linear.weight.mean(1, keepdim=True)
        model.linear.weight *= 4
        model.linear.bias.zero_()
        # Fitted statistics, so that eval mode too responds to the image.
        for _ in range(30):
            model(images(8, (channels, *SHAPE[1:])))
    return model


def images(count, shape=SHAPE, dtype=torch.float32):
    """Some pixels lie on the faces of the box."""
    return (torch.rand(count, *shape, dtype=dtype) * 1.2 - 0.1).clamp(0, 1)
