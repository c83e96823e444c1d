"""Methods with no state and no penalty: they differ in their start and their step."""

import functools
import math

import torch
from torch import Tensor, nn

from benchmarks.stock.methods.base import EPS, SMOOTHED, Batch, Discarding, Loss, Setup, compiled
from benchmarks.stock.network import Classifier


class Fgsm(Discarding):
    """From the clean image."""


class FgsmNr(Discarding):
    start_kind, start_scale, step_size = "normal", EPS / 2, EPS / 2


class FgsmBr(Discarding):
    start_kind, start_scale = "bernoulli", EPS / 2


class FgsmRs(Discarding):
    start_kind, step_size = "uniform", 1.25 * EPS


class NFgsm(Discarding):
    start_kind, start_scale, projects = "uniform", 2 * EPS, False


class Pgd(Discarding):
    start_kind, step_size, steps = "uniform", EPS / 4, 10


class ZeroGrad(Discarding):
    start_kind, step_size = "uniform", 2 * EPS
    criterion, averaging = SMOOTHED, "ema"

    def stepped(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        size = gradient.abs()
        threshold = size.flatten(1).kthvalue(math.ceil(0.35 * (x[0].numel() - 1)) + 1).values
        return super().stepped(point, gradient * (size >= threshold.view(-1, 1, 1, 1)), x)


class Ckpt(FgsmRs):
    attacks_in_eval = True

    def loss(self, batch: Batch) -> Loss:
        point, _, logits = self.attack(batch)
        return self.training_loss(self._first_fooling(point, logits, batch.x, batch.y), batch.x, batch.y)

    @compiled
    def _first_fooling(self, point: Tensor, at_start: Tensor, x: Tensor, y: Tensor) -> Tensor:
        thirds = self.frozen.network.logits(torch.cat((x.lerp(point, 1 / 3), x.lerp(point, 2 / 3))))
        right = torch.cat((at_start, thirds)).argmax(1).view(3, -1) == y
        survived = right.cumprod(0).sum(0, dtype=x.dtype)
        return x.lerp(point, survived.view(-1, 1, 1, 1) / 3)


def _sites(network: Classifier) -> list[nn.Module]:
    """The stem's convolution and the first stage."""
    modules = list(network.named_modules())
    return [
        next(module for name, module in modules if name.rpartition(".")[2] in names)
        for names in (("conv1",), ("layer1", "block1"))
    ]


class Slat(Discarding):
    """A compiled pass hides its activations, so their gradients are read from zeros added to them."""

    step_size = 0.9 * EPS

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._probes: list[Tensor] = []
        self._slopes: list[Tensor] = []
        watching = [site.register_forward_hook(self._make_probe) for site in _sites(self.frozen.network)]
        self.frozen.network.eval().logits(setup.example)
        self.frozen.network.train()
        for hook in watching:
            hook.remove()
        for network, tap in ((self.frozen.network, self._add_probe), (self.network, self._perturb)):
            for number, site in enumerate(_sites(network)):
                site.register_forward_hook(functools.partial(tap, number))

    def _make_probe(self, _site: nn.Module, _inputs: object, activation: Tensor) -> None:
        self._probes.append(activation.new_zeros(()).expand_as(activation).requires_grad_())

    def _add_probe(self, number: int, _site: nn.Module, _inputs: object, activation: Tensor) -> Tensor:
        return activation + self._probes[number]

    def _perturb(self, number: int, _site: nn.Module, _inputs: object, activation: Tensor) -> Tensor:
        held = activation.detach()
        low, high = held.amin((2, 3), keepdim=True), held.amax((2, 3), keepdim=True)
        return activation + (held.add(self._slopes[number].sign(), alpha=EPS).clamp(low, high) - held)

    def slope(self, point: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        leaf = point.detach().requires_grad_()
        value, logits = self.attack_pass(leaf, y)
        gradient, *self._slopes = torch.autograd.grad(value, [leaf, *self._probes])
        return gradient, logits

    def loss(self, batch: Batch) -> Loss:
        loss = super().loss(batch)
        self._slopes = []
        return loss
