"""What a method is: a dataclass of options, a loss, and declared state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.attacks import DEFAULT_EPS, Noise, Start, Threat
from fastcore_at.errors import InputError
from fastcore_at.kernels.perturb import Norm
from fastcore_at.methods.network import Mode, Network, Output
from fastcore_at.options import NonNegative, Positive, Share

Averaging = Literal["none", "ema", "se-ema", "auto-ema"]


@dataclass(frozen=True)
class Task:
    """What a method needs to size its state. `samples` is None in a user's own loop."""

    samples: int | None
    shape: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class Batch:
    x: Tensor
    y: Tensor
    noise: Noise
    index: Tensor | None = None
    """Each sample's place in the training set, where that is known."""
    state: Mapping[str, Tensor] = field(default_factory=dict)
    """The tensors from `Method.create_state`. Change them in place."""
    program: str = "main"


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    logits: Tensor
    """On the adversarial batch."""
    reference_logits: Tensor | None = None
    """Before the attack. Auto-EMA's gate compares the two accuracies."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Further scalars, logged as their means over each epoch."""


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """Subclass this as a frozen dataclass. Fields are the options; lengths are in units of eps.

    `loss` is captured once and replayed, so it must keep its tensors on the device and not branch on them.
    """

    summary: ClassVar[str] = ""
    paper: ClassVar[str] = ""
    recipe: ClassVar[Mapping[str, Any]] = {}
    """Training settings that differ from the defaults."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Options and training settings for known data sets."""

    eps: NonNegative = DEFAULT_EPS["linf"]
    norm: Norm = "linf"
    init: Start = "uniform"
    init_scale: NonNegative = 1.0
    step_scale: NonNegative = 1.0
    attack_mode: Mode = "train"
    smoothing: Share = 0.0
    averaging: Averaging = "none"
    ema_decay: Share = 0.999
    gate_threshold: Positive = 0.75
    gate_offset: float = 0.0
    gate_inclusive: bool = True

    def __post_init__(self) -> None:
        Threat(self.eps, self.norm)

    @abstractmethod
    def loss(self, network: Network, batch: Batch) -> Outcome: ...

    def passes(self) -> tuple[int, int, int]:
        """Forward, input-gradient and weight-gradient passes in one step."""
        return 2, 1, 1

    def create_state(self, task: Task) -> dict[str, Tensor]:
        """Tensors that last between steps. The engine keeps their addresses, and saves them with the run."""
        return {}

    def program(self, step: int) -> str:
        """Which variant of the loss runs at `step`. It arrives as `batch.program`, and gets its own graph."""
        return "main"

    @property
    def threat(self) -> Threat:
        return Threat(self.eps, self.norm)

    def start(self, batch: Batch) -> Tensor:
        return self.threat.start(batch.x, self.init, batch.noise, self.init_scale)

    def attack_step(
        self,
        network: Network,
        batch: Batch,
        point: Tensor,
        loss: Callable[[Output], Tensor],
        keep: bool = False,
    ) -> tuple[Tensor, Output]:
        """One step up `loss` from `point`: the new point, and the network's output at the old one."""
        gradient, output = network.gradient(loss, point, mode=self.attack_mode, keep=keep)
        return self.threat.step(point, gradient, batch.x, self.step_scale * self.eps), output

    def check_classes(self, classes: int) -> None:
        if 1 - self.smoothing <= 1 / classes + 1e-12:
            raise InputError(
                f"smoothing {self.smoothing:g} leaves the true class no larger than the others. "
                f"With {classes} classes it must be below {1 - 1 / classes:.4g}."
            )

    def cross_entropy(self, logits: Tensor, y: Tensor) -> Tensor:
        """The batch mean, with `smoothing` of the target shared among the wrong classes."""
        if not self.smoothing:
            return F.cross_entropy(logits, y)
        batch, classes = logits.shape
        self.check_classes(classes)
        # Half the launches of F.cross_entropy(label_smoothing=...).
        weights = torch.full_like(logits, -self.smoothing / (classes - 1) / batch)
        weights.scatter_(1, y[:, None], (self.smoothing - 1) / batch)
        return (logits.log_softmax(1) * weights).sum()

    def gate(self, correct: Tensor, reference_correct: Tensor) -> Tensor:
        """Auto-EMA averages only while the attack is strong: when it leaves few of the right answers."""
        # float64, so that a tie such as 41 against 0.82 * 50 falls as it does in Python.
        limit = (reference_correct.double() + self.gate_offset) * self.gate_threshold
        return correct <= limit if self.gate_inclusive else correct < limit
