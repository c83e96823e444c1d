"""Models to evaluate, and checks on the results."""

import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.kernels.proof import full_precision


class LinearTask:
    """Images far from the faces of the box, so that robust accuracy has a closed form."""

    def __init__(self, classes=2, norm="linf", shape=(3, 4, 4), count=60, scale=1.0):
        x = 0.3 + 0.4 * torch.rand(count + 20, *shape)
        self.model = nn.Sequential(nn.Flatten(), layer := nn.Linear(x[0].numel(), classes))
        with torch.no_grad():
            layer.weight.mul_(scale)
            layer.bias.copy_(-0.5 * layer.weight.sum(1))
            logits = self.model(x)
            y = logits.argmax(1)
            y[:5] = (y[:5] + 1) % classes
            lengths = (layer.weight[y, None] - layer.weight).norm(1 if norm == "linf" else 2, dim=2)
            distance = ((logits.gather(1, y[:, None]) - logits) / lengths).nan_to_num(torch.inf).amin(1)
        self.norm, self.eps = norm, 1.01 * float(distance.median())
        # Rounding would decide these.
        clear = ((distance / self.eps - 1).abs() > 1e-3).nonzero()[:count, 0]
        self.x, self.y, self.distance = x[clear], y[clear], distance[clear]
        self.clean, self.robust = self.distance > 0, self.distance > self.eps

    def evaluate(self, attacks, model=None, **options):
        options = {"eps": self.eps, "norm": self.norm, **options}
        return fat.evaluate(self.model if model is None else model, self.x, self.y, attacks, **options)


def assert_true_examples(model, x, y, result):
    """There is one for each sample that is not correct, and it is allowed, and misclassified."""
    assert result.examples.keys() == result.correct.keys() - {"clean"}
    for name, (index, images) in result.examples.items():
        assert torch.equal(index, (~result.correct[name]).nonzero()[:, 0])
        moves = (images - x.cpu()[index]).flatten(1)
        assert (
            moves.norm(torch.inf if result.protocol.norm == "linf" else 2, dim=1)
            <= result.protocol.eps + 1e-6
        ).all()
        assert ((images >= 0) & (images <= 1)).all()
        with torch.no_grad(), full_precision():
            assert (model(images.to(x.device)).argmax(1).cpu() != y.cpu()[index]).all()


def self_labelled(model, count, shape=(3, 8, 8), device="cpu"):
    """Images, some pixels on the faces of the box, on which a random `model` gives varied labels."""
    x = (torch.rand(count, *shape, device=device) * 1.2 - 0.1).clamp(0, 1)
    head = [layer for layer in model.to(device).modules() if isinstance(layer, nn.Linear)][-1]
    with torch.no_grad():
        for _ in range(30):
            model.train()(x)
        head.weight.div_(model.eval()(x).std(0).mean())
        head.bias.sub_(model(x).mean(0))
        return x, model(x).argmax(1)


class Wrapped(nn.Module):
    """`forward(model, x)` as a module."""

    def __init__(self, model, forward):
        super().__init__()
        self.model, self._forward = model, forward

    def forward(self, x):
        return self._forward(self.model, x)
