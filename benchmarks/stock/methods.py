"""Each method's attack and training loss, at its CIFAR-10 settings."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.stock import kernels
from benchmarks.stock.network import Classifier, Frozen, Output

EPS = 8 / 255

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Loss = tuple[Tensor, Tensor | None]
"""The training loss and, for a method that averages its weights, whether the gate is open."""


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def _correct(logits: Tensor, y: Tensor) -> Tensor:
    return (logits.argmax(1) == y).sum(dtype=torch.float64)


class StockMethod(ABC):
    averages = False

    def __init__(self, network: Classifier, compiler: Compiler) -> None:
        self.network = network
        # On the CPU, compiled random numbers are slower than eager ones.
        self.start = compiler(self.draw_start) if network.head.weight.is_cuda else self.draw_start
        self._training_loss = compiler(self.training_loss)

    @abstractmethod
    def draw_start(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def training_loss(self, point: Tensor, x: Tensor, y: Tensor) -> Loss: ...

    def loss(self, x: Tensor, y: Tensor) -> Loss:
        return self._training_loss(self.start(x), x, y)


class Pgd(StockMethod):
    def __init__(
        self, network: Classifier, compiler: Compiler, steps: int = 10, step_size: float = EPS / 4
    ) -> None:
        super().__init__(network, compiler)
        self._frozen, self._steps, self._step_size = Frozen(network), steps, step_size
        self._attack_loss, self._sign_step = compiler(self.attack_loss), compiler(kernels.sign_step)

    def draw_start(self, x: Tensor) -> Tensor:
        return kernels.uniform_start(x, EPS)

    def attack_loss(self, point: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self._frozen.network(point)[0][0], y)

    def training_loss(self, point: Tensor, x: Tensor, y: Tensor) -> Loss:
        return F.cross_entropy(self.network(point)[0][0], y), None

    def loss(self, x: Tensor, y: Tensor) -> Loss:
        self._frozen.refresh()
        point = self.start(x)
        for _ in range(self._steps):
            leaf = point.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self._attack_loss(leaf, y), leaf)
            point = self._sign_step(point, gradient, x, self._step_size, EPS)
        return self._training_loss(point, x, y)


class Law(Pgd):
    averages = True

    def __init__(self, network: Classifier, compiler: Compiler) -> None:
        super().__init__(network, compiler, steps=1, step_size=EPS)

    def draw_start(self, x: Tensor) -> Tensor:
        return kernels.bernoulli_start(x, EPS / 2)

    def attack_loss(self, point: Tensor, y: Tensor) -> Tensor:
        # The authors' code applies the softmax twice.
        return F.cross_entropy(self._frozen.network(point)[0][0].softmax(1), y)

    def training_loss(self, point: Tensor, x: Tensor, y: Tensor) -> Loss:
        (z_ref, h_ref), (z, h) = self.network(x, point)
        classes = z.shape[1]
        fit = F.cross_entropy(z, y, label_smoothing=0.3 * classes / (classes - 1))
        ratio = kernels.authors_ratio(z, z_ref, h, h_ref, point, x)
        return fit + 12 * ratio, _correct(z, y) < 0.82 * _correct(z_ref, y)


class LawPaper(StockMethod):
    """Its first pass is backed through twice: to the images for the attack, then to the weights."""

    averages = True

    def draw_start(self, x: Tensor) -> Tensor:
        return kernels.bernoulli_start(x, EPS / 2)

    def training_loss(self, point: Tensor, x: Tensor, y: Tensor) -> Loss:
        first_pass = self._traced_first_pass if torch.compiler.is_compiling() else self._eager_first_pass
        gradient, (z_ref, h_ref) = first_pass(point, y)
        x_adv = kernels.sign_step(point, gradient, x, EPS, EPS)
        ((z, h),) = self.network(x_adv)
        ratio = kernels.paper_ratio(z, z_ref, h, h_ref, x_adv, point)
        return F.cross_entropy(z, y) + 14 * ratio, _correct(z, y) <= 0.75 * _correct(z_ref, y)

    def _eager_first_pass(self, point: Tensor, y: Tensor) -> tuple[Tensor, Output]:
        leaf = point.detach().requires_grad_()
        (output,) = self.network(leaf)
        return torch.autograd.grad(F.cross_entropy(output[0], y), leaf, retain_graph=True)[0], output

    def _traced_first_pass(self, point: Tensor, y: Tensor) -> tuple[Tensor, Output]:
        """A compiled backward finds every gradient at each call, so the attack's goes in the forward."""
        differentiate = torch.func.grad(self._attack_loss, has_aux=True)
        gradient, output = differentiate(point, y, dict(self.network.named_buffers()))
        return gradient.detach(), output

    def _attack_loss(self, point: Tensor, y: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Output]:
        # Batch-norm may update its statistics under torch.func only if they are arguments.
        (output,) = torch.func.functional_call(self.network, buffers, (point,))
        return F.cross_entropy(output[0], y), output


METHODS: dict[str, Callable[[Classifier, Compiler], StockMethod]] = {
    "law": Law,
    "law-paper": LawPaper,
    "fgsm-rs": functools.partial(Pgd, steps=1, step_size=1.25 * EPS),
    "pgd": Pgd,
}
