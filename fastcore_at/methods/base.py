"""What a method is: a dataclass of options, a loss, and declared state."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, dataclass_transform

import torch
from torch import Tensor

from fastcore_at.attacks import DEFAULT_EPS, Threat
from fastcore_at.errors import InputError
from fastcore_at.kernels.perturb import Norm
from fastcore_at.methods.batch import Batch, Clock, Review
from fastcore_at.methods.mixing import Mix
from fastcore_at.methods.network import Network
from fastcore_at.methods.state import State, Task
from fastcore_at.options import NonNegative, Positive, Share, option_types

Averaging = Literal["none", "ema", "se-ema", "auto-ema"]
Settings = Mapping[str, Any]

GATE_OPTIONS = ("gate_threshold", "gate_offset", "gate_inclusive")


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    logits: Tensor
    """On the adversarial batch."""
    reference_logits: Tensor | None = None
    """Before the attack. Auto-EMA's gate compares the two accuracies."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Further scalars, logged as their means over each epoch."""
    input_gradient: tuple[Tensor, Callable[[Tensor], None]] | None = None
    """A tensor, and a function that is handed the loss's gradient in it by the weights' backward pass."""

    def plus(self, name: str, term: Tensor, weight: float | Tensor) -> "Outcome":
        """With `weight` times `term` added to the loss, and `term` logged."""
        if isinstance(weight, Tensor):
            loss = torch.addcmul(self.loss, term, weight.to(term.dtype, copy=True))
        else:
            loss = torch.add(self.loss, term, alpha=weight)
        return dataclasses.replace(self, loss=loss, metrics={**self.metrics, name: term})


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """Each subclass is a frozen dataclass. Its fields are the options; lengths are in units of eps.

    `loss` is captured once and replayed, so it must keep its tensors on the device and not branch on them.
    """

    summary: ClassVar[str] = ""
    paper: ClassVar[str] = ""
    guesses: ClassVar[str] = ""
    """Where the sources leave room, and what was chosen."""
    recipe: ClassVar[Settings] = {}
    """Training settings that differ from the defaults."""
    presets: ClassVar[Mapping[str, Settings]] = {}
    """Options and training settings for known data sets."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """Inherited options that mean nothing to this method, and so are refused."""

    eps: NonNegative = DEFAULT_EPS["linf"]
    norm: Norm = "linf"
    step_scale: NonNegative = 1.0
    project: bool = True
    box: bool = True
    smoothing: Share = 0.0
    uniform_smoothing: Share = 0.0
    mix: Mix = "none"
    averaging: Averaging = "none"
    ema_decay: Share = 0.999
    gate_threshold: Positive = 0.75
    gate_offset: float = 0.0
    gate_inclusive: bool = True
    weight_perturbation: NonNegative = 0.0
    """AWP's gamma: the length of each weight tensor's perturbation, as a share of its own."""
    perturb_from: Share = 0.0
    """As a share of the run."""

    def __init_subclass__(cls) -> None:
        # A plain dataclass would ignore a new default that lacks the decorator or an annotation.
        inherited = {
            field.name: field.type
            for base in cls.__bases__
            if dataclasses.is_dataclass(base)
            for field in dataclasses.fields(base)
        }
        # With several bases it would also take all defaults from the first, even those that it only inherits.
        known = dir(cls) if len(cls.__bases__) > 1 else vars(cls)
        overridden = {name: kind for name, kind in inherited.items() if name in known}
        cls.__annotations__ = overridden | inspect.get_annotations(cls)
        dataclass(frozen=True, kw_only=True)(cls)
        # So that writing the decorator as well does no harm.
        del cls.__setattr__, cls.__delattr__

    def __post_init__(self) -> None:
        Threat(self.eps, self.norm)
        if self.averaging == "none":
            self.refuse_unused("averaging", "ema_decay")
        if self.averaging != "auto-ema":
            self.refuse_unused("averaging=auto-ema", *GATE_OPTIONS)
        if not self.weight_perturbation:
            self.refuse_unused("weight_perturbation", "perturb_from")

    @classmethod
    def implied(cls, given: Settings) -> Settings:
        """Defaults, of options or of training settings, that follow from the options given."""
        return {}

    def refuse_unused(self, missing: str, *names: str) -> None:
        """Options that do nothing without `missing` must keep their default, or the value of a preset."""
        presets = [*self.presets.values(), self.implied(vars(self))]
        for option in dataclasses.fields(self):
            usual = [option.default, *(preset.get(option.name) for preset in presets)]
            if option.name in names and getattr(self, option.name) not in usual:
                raise InputError(f"{option.name} does nothing without {missing}.")

    @abstractmethod
    def loss(self, network: Network, batch: Batch) -> Outcome: ...

    def minimize(self, network: Network, batch: Batch, fit: Callable[[Batch], Outcome]) -> Outcome:
        """`fit(batch)`, the part of the loss that follows the attack, under `weight_perturbation` if set."""
        if self.weight_perturbation:
            share: float | Tensor = self.weight_perturbation
            if self.perturb_from:
                share = batch.clock.has_passed(self.perturb_from).to(batch.x.dtype) * share
            network.perturb_weights(lambda: fit(batch.rehearsal()).loss, share)
        return fit(batch)

    def close_epoch(self, network: Network, review: Review) -> dict[str, Any]:
        """Runs on the host after each epoch. What it returns is logged, and must suit JSON."""
        return {}

    def passes(self) -> tuple[int, int, int]:
        """Forward, input-gradient and weight-gradient passes for each batch, occasional ones aside."""
        return 2, 1, 1

    def updates_per_batch(self) -> int:
        return 1

    def create_state(self, task: Task) -> State:
        """What lasts between steps. The engine keeps its addresses, and saves it with the run."""
        return {}

    def program(self, clock: Clock[int]) -> str:
        """Which variant of the loss runs now. It arrives as `batch.program`, and gets its own graph."""
        return "main"

    @classmethod
    def option_types(cls) -> dict[str, Any]:
        return {name: kind for name, kind in option_types(cls).items() if name not in cls.fixed}

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.option_types()}

    @property
    def threat(self) -> Threat:
        return Threat(self.eps, self.norm)

    def step(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        """One step of `step_scale` eps up `gradient`, then into the ball round `x` and into [0, 1]."""
        return self.threat.step(point, gradient, x, self.step_scale * self.eps, self.project, self.box)

    def confidence(self, classes: int) -> float:
        """The target for the true class. `smoothing` goes to the others; `uniform_smoothing` then to all."""
        confidence = (1 - self.smoothing) * (1 - self.uniform_smoothing) + self.uniform_smoothing / classes
        if confidence <= 1 / classes + 1e-12:
            raise InputError(
                f"smoothing {self.smoothing:g} leaves the true class no larger than the others. "
                f"With {classes} classes it must be below {1 - 1 / classes:.4g}."
            )
        return confidence

    def cross_entropy(self, logits: Tensor, batch: Batch) -> Tensor:
        """The training loss: a batch mean, with this method's smoothing."""
        return batch.cross_entropy(logits, self.confidence(logits.shape[1]))

    def gate(self, correct: Tensor, reference_correct: Tensor) -> Tensor:
        """Auto-EMA averages only while the attack is strong: when it leaves few of the right answers."""
        # float64, so that a tie such as 41 against 0.82 * 50 falls as it does in Python.
        limit = (reference_correct.double() + self.gate_offset) * self.gate_threshold
        return correct <= limit if self.gate_inclusive else correct < limit
