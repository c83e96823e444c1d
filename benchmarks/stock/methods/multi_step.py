"""Standard training, and the methods that are built on PGD-10."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.extent import STEADY_LESSON
from benchmarks.stock import kernels, noise
from benchmarks.stock.methods.base import (
    EPS,
    Batch,
    CrossEntropy,
    Discarding,
    Loss,
    Setup,
    StockMethod,
    compiled,
    drawing,
)
from benchmarks.stock.methods.one_step import Pgd
from benchmarks.stock.network import Classifier, probing

# Their sources give eps as 0.031, the step as 0.007 and the noise as 0.001.
_SOURCE_STEP, _SOURCE_NOISE = EPS * 7 / 31, EPS / 31


def per_sample(values: Tensor) -> Tensor:
    return values[..., None, None, None]


class Standard(StockMethod):
    def loss(self, batch: Batch) -> Loss:
        return self._fit(batch.x, batch.y)

    @compiled
    def _fit(self, x: Tensor, y: Tensor) -> Loss:
        return Loss(F.cross_entropy(self.network.logits(x), y))


class PgdSmoothed(Pgd):
    criterion = CrossEntropy(0.7)


class Examples(NamedTuple):
    """What a training loss is taken over."""

    point: Tensor
    x: Tensor
    y: Tensor
    criterion: CrossEntropy
    kl_weight: float | Tensor


class Trainee:
    """A network that takes its loss at weights moved up that loss, by `gamma` of each tensor's norm."""

    def __init__(self, network: Classifier, gamma: Tensor | None) -> None:
        self.network, self._gamma, self._probe = network, gamma, probing(network)
        self._weights: list[Tensor] = [weight for weight in self._probe.parameters() if weight.requires_grad]
        self._shifts: list[tuple[Tensor, Tensor, Tensor]] = []

    def loss(self, loss_of: Callable[[Classifier, Examples], Tensor], examples: Examples) -> Tensor:
        if self._gamma is not None:
            gradients = list(torch.autograd.grad(loss_of(self._probe, examples), self._weights))
            with torch.no_grad():
                sizes, slopes = torch.stack(torch._foreach_norm(self._weights + gradients)).chunk(2)
                scales = self._gamma * sizes / (slopes + 1e-20)
            self._shifts = list(zip(self._weights, gradients, scales.unbind(), strict=True))
            self._shift(1)
        return loss_of(self.network, examples)

    def restore(self) -> None:
        self._shift(-1)
        self._shifts = []

    @torch.no_grad()
    def _shift(self, sign: int) -> None:
        for weight, gradient, scale in self._shifts:
            weight.addcmul_(gradient, scale, value=sign)


class MultiStep(Discarding):
    """Its passes take the network as an argument, so that copies of it share their compiled code."""

    start_kind: noise.Kind = "uniform"
    step_size, steps, attacks_in_eval = EPS / 4, 10, True
    kl_weight = 0.0
    gamma, warm_up = 0.0, 0.0
    """AWP's size, and the share of the run before it begins."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.current_gamma = setup.example.new_zeros(()) if self.gamma else None
        self.trainee = Trainee(self.network, self.current_gamma)

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        if self.current_gamma is not None:
            self.current_gamma.fill_(self.gamma * (epoch >= round(self.warm_up * epochs)))

    def target(self, batch: Batch) -> Tensor:
        """For the attack's cross-entropy: labels, or probabilities."""
        return batch.y

    @compiled
    def logits(self, frozen: Classifier, images: Tensor) -> Tensor:
        return frozen.logits(images)

    def perturb(self, batch: Batch) -> Tensor:
        point, target = self.start(batch), self.target(batch)
        for _ in range(self.steps):
            point = self.step(point, self.slope(point, target)[0], batch.x)
        return point

    def loss(self, batch: Batch) -> Loss:
        self.frozen.refresh()
        examples = Examples(self.perturb(batch), batch.x, batch.y, self.criterion, self.kl_weight)
        return Loss(self.trainee.loss(self.loss_of, examples))

    @compiled
    def loss_of(self, network: Classifier, examples: Examples) -> Tensor:
        return examples.criterion(network.logits(examples.point), examples.y)

    def after_update(self) -> None:
        self.trainee.restore()


class Awp(MultiStep):
    attacks_in_eval, gamma = False, 0.01


class Trades(MultiStep):
    start_kind, start_scale, boxes_start = "normal", _SOURCE_NOISE, False
    step_size, kl_weight = _SOURCE_STEP, 6.0

    def target(self, batch: Batch) -> Tensor:
        # The cross-entropy against p is the KL divergence from it, plus a constant.
        return self.logits(self.frozen.network, batch.x).softmax(1)

    @compiled
    def loss_of(self, network: Classifier, examples: Examples) -> Tensor:
        (clean, _), (logits, _) = network(examples.x, examples.point)
        divergence = (clean.softmax(1) * (clean.log_softmax(1) - logits.log_softmax(1))).sum(1)
        return examples.criterion(clean, examples.y) + (examples.kl_weight * divergence).mean()


class TradesAwp(Trades):
    start_scale, step_size, gamma, warm_up = 0.001, EPS / 4, 0.005, 10 / 200


class Mart(MultiStep):
    start_kind, start_scale, boxes_start = "normal", _SOURCE_NOISE, False
    step_size, kl_weight = _SOURCE_STEP, 5.0

    @compiled
    def loss_of(self, network: Classifier, examples: Examples) -> Tensor:
        (clean, _), (logits, _) = network(examples.x, examples.point)
        p, q = clean.softmax(1), logits.softmax(1)
        own = examples.y[:, None] == torch.arange(q.shape[1], device=q.device)
        margin = -(1.0001 - q.masked_fill(own, 0).amax(1) + 1e-12).log()
        divergence = (p * (clean.log_softmax(1) - (q + 1e-12).log())).sum(1)
        penalty = margin + examples.kl_weight * (1.0000001 - (p * own).sum(1)) * divergence
        return examples.criterion(logits, examples.y) + penalty.mean()


class Friendly(MultiStep):
    """A graph cannot stop early, so this and DART mask the samples that have."""

    step_size = _SOURCE_STEP

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._delay = setup.example.new_zeros((), dtype=torch.int64)

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self._delay.fill_(sum(epoch >= round(rise / 120 * epochs) for rise in (50, 90)))

    def perturb(self, batch: Batch) -> Tensor:
        point, mistakes = self.start(batch), torch.zeros_like(batch.y)
        for _ in range(self.steps):
            gradient, logits = self.slope(point, batch.y)
            point, mistakes = self._patient_step(point, gradient, logits, mistakes, batch.x, batch.y)
        return point

    @drawing
    def _patient_step(
        self, point: Tensor, gradient: Tensor, logits: Tensor, mistakes: Tensor, x: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensor]:
        mistakes = mistakes + (logits.argmax(1) != y)
        moved = self.stepped(noise.around(point, _SOURCE_NOISE, "normal", box=False), gradient, x)
        return moved.where(per_sample(mistakes <= self._delay), point), mistakes


class Dart(MultiStep):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._threshold = setup.example.new_zeros(())

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self._threshold.fill_(max(0, 0.5 * (1 - 1.2 * epoch / epochs)))

    def attack_objective(self, logits: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits, y, reduction="sum")

    def perturb(self, batch: Batch) -> Tensor:
        x, y, start = batch.x, batch.y, self.start(batch)
        point, live = self.step(start, self.slope(start, y)[0], x), torch.ones_like(y, dtype=torch.bool)
        for _ in range(self.steps - 1):
            point, live = self._step_unless_stationary(point, self.slope(point, y)[0], live, x)
        return point

    @compiled
    def _step_unless_stationary(
        self, point: Tensor, gradient: Tensor, live: Tensor, x: Tensor
    ) -> tuple[Tensor, Tensor]:
        live = live & ((EPS * gradient.abs() - (point - x) * gradient).sum((1, 2, 3)) > self._threshold)
        return self.stepped(point, gradient, x).where(per_sample(live), point), live


class Cat(MultiStep):
    """The host knows the lesson, so each step runs on just the parts that take it."""

    last_lesson = 7

    def perturb(self, batch: Batch) -> Tensor:
        x, y, point = batch.x, batch.y, self.start(batch)
        part = len(x) // (STEADY_LESSON + 1)
        sizes = self._draw_sizes(x, part)
        point[:part] = x[:part]
        for number in range(1, STEADY_LESSON + 1):
            live = slice(number * part, None)
            gradient, _ = self.slope(point[live], y[live])
            point[live] = self._sized_step(point[live], gradient, x[live], sizes[live])
        return point

    @drawing
    def _draw_sizes(self, x: Tensor, part: int) -> Tensor:
        steps = (torch.arange(len(x), device=x.device) // max(part, 1)).clamp(1, STEADY_LESSON)
        shares, counts = noise.shares(x, self.last_lesson)[steps - 1], steps.to(x.dtype)
        return per_sample(2 * EPS / counts * (1 + shares * (10 / counts - 1)))

    @compiled
    def _sized_step(self, point: Tensor, gradient: Tensor, x: Tensor, size: Tensor) -> Tensor:
        return kernels.sign_step(point, gradient, x, size, EPS)
