"""What a stock method is, and the two ways in which one attacks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.stock import kernels, noise
from benchmarks.stock.network import Classifier, Frozen, Output, input_gradient

EPS = 8 / 255

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def compiled(method: Function) -> Function:
    """Marks a method that goes through the compiler. It must not call another that is marked."""
    return cast(Function, lambda self, *args: self.compile(method)(self, *args))


def drawing(method: Function) -> Function:
    """As `compiled`, for a method that draws random numbers."""
    traced = compiled(method)
    return cast(Function, lambda self, *args: (traced if self.compiles_noise else method)(self, *args))


@dataclass(frozen=True)
class Setup:
    network: Classifier
    example: Tensor
    """A batch of images, in the layout that the steps use."""
    samples: int
    compiler: Compiler
    fused: bool

    def images(self, count: int) -> Tensor:
        if self.example.is_contiguous():
            return self.example.new_zeros(count, *self.example.shape[1:])
        _, channels, height, width = self.example.shape
        return self.example.new_zeros(count, height, width, channels).permute(0, 3, 1, 2)

    def adam(self, module: nn.Module, **options: Any) -> torch.optim.Adam:
        """Also moves `module` to the batches' device and type."""
        parameters = module.to(self.example).parameters()
        capturable = self.fused and self.example.is_cuda
        return torch.optim.Adam(parameters, 1e-3, fused=self.fused or None, capturable=capturable, **options)


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    rows: Tensor
    """Each sample's place in the training set."""
    opens_period: bool


class Loss(NamedTuple):
    value: Tensor
    gate: Tensor | None = None
    """For Auto-EMA: whether to average now."""


@dataclass(frozen=True)
class CrossEntropy:
    """`confidence` stays on the true class and the others share the rest. `spread` then goes to all."""

    confidence: float = 1.0
    spread: float = 0.0

    def __call__(self, logits: Tensor, y: Tensor) -> Tensor:
        classes = logits.shape[1]
        moved = (1 - self.confidence) * classes / (classes - 1)
        return F.cross_entropy(logits, y, label_smoothing=moved + self.spread * (1 - moved))


SMOOTHED = CrossEntropy(spread=0.4)
FASTAT_DECAY = 0.9995
"""The FastAT benchmark's methods train on `SMOOTHED`, and average their weights with this decay."""


class StockMethod(ABC):
    averaging: Literal["none", "ema", "auto-ema"] = "none"
    updates = 1
    """Of the weights, on each batch."""
    period = 1
    """In batches. The first of each period runs another program than the rest."""
    indexed = False
    """Whether it reads `Batch.rows`."""

    def __init__(self, setup: Setup) -> None:
        self.network, self.compile = setup.network, functools.cache(setup.compiler)
        # On the CPU, compiled random numbers are slower than eager ones.
        self.compiles_noise = setup.example.is_cuda

    def begin_epoch(self, epoch: int, epochs: int) -> None:  # noqa: B027
        """Runs outside any graph, so it must change its tensors in place."""

    @abstractmethod
    def loss(self, batch: Batch) -> Loss: ...

    def backward(self, loss: Tensor, parameters: list[nn.Parameter]) -> None:
        torch.autograd.backward(loss, inputs=parameters)

    def after_update(self) -> None:  # noqa: B027
        """Runs between the optimiser's step and the weight average."""


class Attacking(StockMethod):
    """A start, and sign steps from it."""

    start_kind: noise.Kind | None = None
    start_scale = EPS
    boxes_start = True
    step_size = EPS
    projects = True
    boxes = True
    attack_criterion = CrossEntropy()
    criterion = CrossEntropy()

    def start(self, batch: Batch) -> Tensor:
        return batch.x if self.start_kind is None else self._draw_start(batch.x, self.start_kind)

    @drawing
    def _draw_start(self, x: Tensor, kind: noise.Kind) -> Tensor:
        return noise.around(x, self.start_scale, kind, self.boxes_start)

    def stepped(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        if self.projects and self.boxes:
            return kernels.sign_step(point, gradient, x, self.step_size, EPS)
        point = point.add(gradient.sign(), alpha=self.step_size)
        if self.projects:
            return point.clamp(x - EPS, x + EPS)
        return point.clamp_(0, 1) if self.boxes else point

    def remember(self, batch: Batch, start: Tensor, gradient: Tensor, point: Tensor) -> None:
        """Update the state, after an attack that went from `start` up `gradient` to `point`."""


class Attack(NamedTuple):
    point: Tensor
    gradient: Tensor
    logits: Tensor
    """These two are from before the last step."""


class Discarding(Attacking):
    """Attacks a frozen twin of the network, and keeps nothing of those passes for the weights' gradient."""

    steps = 1
    attacks_in_eval = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.frozen = Frozen(self.network)
        self.frozen.network.train(not self.attacks_in_eval)

    def attack_objective(self, logits: Tensor, y: Tensor) -> Tensor:
        return self.attack_criterion(logits, y)

    @compiled
    def attack_pass(self, point: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.frozen.network.logits(point)
        return self.attack_objective(logits, y), logits.detach()

    def slope(self, point: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The attack's gradient at `point`, and the logits there."""
        leaf = point.detach().requires_grad_()
        value, logits = self.attack_pass(leaf, y)
        return torch.autograd.grad(value, leaf)[0], logits

    @compiled
    def step(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        return self.stepped(point, gradient, x)

    def attack(self, batch: Batch) -> Attack:
        self.frozen.refresh()
        point = start = self.start(batch)
        for _ in range(self.steps):
            gradient, logits = self.slope(point, batch.y)
            point = self.step(point, gradient, batch.x)
        self.remember(batch, start, gradient, point)
        return Attack(point, gradient, logits)

    def loss(self, batch: Batch) -> Loss:
        return self.training_loss(self.attack(batch).point, batch.x, batch.y)

    @compiled
    def training_loss(self, point: Tensor, x: Tensor, y: Tensor) -> Loss:
        return Loss(self.criterion(self.network.logits(point), y))


class Keeping(Attacking):
    """Its first pass is backed through twice: to the images for the attack, then to the weights."""

    def targets(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """For the attack, and for training."""
        return y, y

    def loss(self, batch: Batch) -> Loss:
        start = self.start(batch)
        loss, gradient, point = self._attack_and_fit(start, batch.x, *self.targets(batch.y))
        self.remember(batch, start, gradient, point)
        return loss

    @compiled
    def _attack_and_fit(
        self, start: Tensor, x: Tensor, attack_target: Tensor, target: Tensor
    ) -> tuple[Loss, Tensor, Tensor]:
        gradient, before = input_gradient(
            self.network, lambda logits: self.attack_criterion(logits, attack_target), start
        )
        point = self.stepped(start, gradient, x)
        return self.fit(point, start, before, x, target), gradient, point

    def fit(self, point: Tensor, start: Tensor, before: Output, x: Tensor, y: Tensor) -> Loss:
        """By default with a penalty on the logits' change."""
        logits = self.network.logits(point)
        return Loss(self.criterion(logits, y) + 10 * F.mse_loss(logits, before[0]))
