"""Methods that carry a perturbation or a loss from step to step."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.stock import kernels, noise
from benchmarks.stock.methods.base import (
    EPS,
    SMOOTHED,
    Attacking,
    Batch,
    CrossEntropy,
    Discarding,
    Keeping,
    Loss,
    Setup,
    StockMethod,
    compiled,
)
from benchmarks.stock.network import Output

_SMOOTHED_TWICE = CrossEntropy(0.6, 0.4)


def normalized(gradient: Tensor) -> Tensor:
    """By the L1 norm of the whole batch."""
    return gradient / torch.linalg.vector_norm(gradient, 1)


class Free(StockMethod):
    updates = 8

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._delta = torch.zeros_like(setup.example)

    def loss(self, batch: Batch) -> Loss:
        self._x, self._point = batch.x, (batch.x + self._delta).requires_grad_()
        return self._fit(self._point, batch.y)

    @compiled
    def _fit(self, point: Tensor, y: Tensor) -> Loss:
        return Loss(F.cross_entropy(self.network.logits(point), y))

    def backward(self, loss: Tensor, parameters: list[nn.Parameter]) -> None:
        torch.autograd.backward(loss, inputs=[*parameters, self._point])
        assert self._point.grad is not None
        self._move(self._point.detach(), self._point.grad, self._x)

    @compiled
    def _move(self, point: Tensor, gradient: Tensor, x: Tensor) -> None:
        self._delta.copy_(kernels.sign_step(point, gradient, x, EPS, EPS) - x)


class Resuming(Attacking):
    """Starts from where the sample's last attack ended."""

    indexed = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.deltas = setup.images(setup.samples)

    def reset(self, kind: noise.Kind, scale: float) -> None:
        torch.mul(noise.centred(kind, self.deltas), scale, out=self.deltas)

    def start(self, batch: Batch) -> Tensor:
        return self._resume(batch.x, batch.rows)

    @compiled
    def _resume(self, x: Tensor, rows: Tensor) -> Tensor:
        return x + self.deltas[rows]

    def remember(self, batch: Batch, start: Tensor, gradient: Tensor, point: Tensor) -> None:
        self._store(batch.rows, point, batch.x)

    @compiled
    def _store(self, rows: Tensor, point: Tensor, x: Tensor) -> None:
        self.deltas[rows] = point - x


class Atta(Resuming, Discarding):
    """The race's batches are not cropped, on either side, so the canvas is the image."""

    step_size, attacks_in_eval = EPS * 0.015 / 0.031, True

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        if epoch == 0 or epoch % 10 == 9:
            self.reset("normal", 0.001)


class Pco(Resuming, Keeping):
    attack_criterion = criterion = CrossEntropy(0.6)

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        if epoch == 0:
            self.reset("bernoulli", EPS)

    def fit(self, point: Tensor, start: Tensor, before: Output, x: Tensor, y: Tensor) -> Loss:
        confidence = before[0].softmax(1).gather(1, y[:, None])
        blend = start.lerp(x.lerp(point, 1.5), confidence.view(-1, 1, 1, 1))
        (logits, _), (blended, _) = self.network(point, blend)
        imbalance = (F.mse_loss(logits, before[0]) - F.mse_loss(logits, blended)).abs()
        return Loss(self.criterion(blended, y) + 10 * imbalance)


class Mep(Resuming):
    """The next start is a step along the sample's momentum."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._momenta = setup.images(setup.samples)

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        super().begin_epoch(epoch, epochs)
        if epoch % 40 == 0:
            self.reset("bernoulli", EPS)
            self._momenta.zero_()

    def remember(self, batch: Batch, start: Tensor, gradient: Tensor, point: Tensor) -> None:
        self._store_momentum(batch.rows, start, gradient, batch.x)

    @compiled
    def _store_momentum(self, rows: Tensor, start: Tensor, gradient: Tensor, x: Tensor) -> None:
        momentum = normalized(gradient).add(self._momenta[rows], alpha=0.3)
        self._momenta[rows] = momentum
        self.deltas[rows] = self.stepped(start, momentum, x) - x


class Pgi(Mep, Keeping):
    attack_criterion = criterion = CrossEntropy(0.6)


class Converging(Attacking):
    """Pulls a reference loss back towards its mean of the previous epoch."""

    criterion, averaging = _SMOOTHED_TWICE, "ema"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._mean, self._active = setup.example.new_zeros(()), setup.example.new_zeros(())
        # Not scalars: compiled by PyTorch 2.11, a change to a float64 scalar on the CPU is lost.
        self._total, self._batches = setup.example.new_zeros(1), setup.example.new_zeros(1)

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        super().begin_epoch(epoch, epochs)
        self._mean.copy_((self._total / self._batches.clamp_min(1)).squeeze())
        self._total.zero_()
        self._batches.zero_()
        self._active.fill_(2 <= epoch < epochs - 1)

    def steadied(self, logits: Tensor, reference_logits: Tensor, y: Tensor) -> Loss:
        reference = self.criterion(reference_logits, y)
        self._total.add_(reference.detach())
        self._batches.add_(1)
        gap = reference.detach() - self._mean
        return Loss(self.criterion(logits, y) + gap.sign() * (gap.abs() > 0.03) * self._active * reference)


class RsCs(Converging, Keeping):
    start_kind, projects, attack_criterion = "uniform", False, SMOOTHED

    def fit(self, point: Tensor, start: Tensor, before: Output, x: Tensor, y: Tensor) -> Loss:
        return self.steadied(self.network.logits(point), before[0], y)


class MepCs(Converging, Mep, Discarding):
    attack_criterion = _SMOOTHED_TWICE

    @compiled
    def training_loss(self, point: Tensor, x: Tensor, y: Tensor) -> Loss:
        (logits, _), (clean, _) = self.network(point, x)
        return self.steadied(logits, clean, y)
