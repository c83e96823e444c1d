"""The shape that most methods share: a start, gradient steps, then a fit with a regulariser."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from fastcore_at.attacks import Start
from fastcore_at.attacks.multistep import Mode
from fastcore_at.errors import InputError
from fastcore_at.methods import regularizers
from fastcore_at.methods.base import Method, Outcome
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network, Output
from fastcore_at.methods.regularizers import REGULARIZERS
from fastcore_at.options import Count, NonNegative

AttackLoss = Literal["plain", "smoothed", "softmax-twice"]
Reference = Literal["clean", "start"]
Fitted = Literal["adversarial", "clean"]


@dataclass(frozen=True)
class Attack:
    start: Tensor
    at_start: Output
    gradient: Tensor
    """At the start."""
    point: Tensor
    clean: Output | None = None
    """If the attack needed it."""


class Attacked(Method):
    """FGSM-AT by default. A subclass changes defaults, and overrides the parts that it does differently."""

    init: Start = "zero"
    init_scale: NonNegative = 1.0
    steps: Count = 1
    attack_mode: Mode = "train"
    attack_loss: AttackLoss = "plain"
    regularizer: regularizers.Name = "none"
    regularizer_weight: NonNegative | None = None
    """None stands for the regulariser's usual weight."""
    reference: Reference = "clean"
    min_max: bool = False
    """Whether the attack climbs the regulariser too."""
    fit_on: Fitted = "adversarial"
    gate_reference: Literal["reference", "clean"] = "reference"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_max or self.fit_on == "clean") and not self._compares_with("clean"):
            raise InputError("min_max and fit_on=clean need a regularizer, with reference=clean.")
        if self.regularizer == "none" and self.regularizer_weight:
            raise InputError("regularizer_weight needs a regularizer.")
        if self.regularizer == "none":
            self.refuse_unused("a regularizer", "reference")
        if self.init == "zero" and type(self).start is Attacked.start:
            self.refuse_unused("a random init", "init_scale")
        if self.regularizer != "none" and self.regularizer_weight is None:
            object.__setattr__(self, "regularizer_weight", REGULARIZERS[self.regularizer].weight)

    def _compares_with(self, reference: str) -> bool:
        return self.regularizer != "none" and self.reference == reference

    def passes(self) -> tuple[int, int, int]:
        sees_clean = self._compares_with("clean") or self.gate_reference == "clean"
        return self.steps + 1 + sees_clean, self.steps, 1 + self.keeps_start() + self._compares_with("clean")

    def loss(self, network: Network, batch: Batch) -> Outcome:
        attack = self.attack(network, batch)

        def fit(batch: Batch) -> Outcome:
            if not self.weight_perturbation:
                return self.fit(network, batch, attack)
            # The passes that the attack kept are of the unperturbed weights.
            at_start = network(attack.start) if self.keeps_start() else attack.at_start
            return self.fit(network, batch, replace(attack, at_start=at_start, clean=None))

        return self.minimize(network, batch, fit)

    def start(self, network: Network, batch: Batch) -> Tensor:
        return self.threat.start(batch.x, self.init, batch.noise, self.init_scale, self.box)

    def keeps_start(self) -> bool:
        """Whether the loss goes back through the attack's first pass."""
        return self._compares_with("start")

    def weight(self, batch: Batch) -> float | Tensor:
        """The regulariser's weight at this step."""
        return self.regularizer_weight or 0.0

    def regularizes_attack(self, batch: Batch) -> bool:
        return self.min_max

    def attack_objective(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.attack_loss == "smoothed":
            return self.cross_entropy(logits, batch)
        return batch.cross_entropy(logits.softmax(1) if self.attack_loss == "softmax-twice" else logits)

    def attack(self, network: Network, batch: Batch) -> Attack:
        return self.attack_from(network, batch, self.start(network, batch))

    def attack_from(self, network: Network, batch: Batch, start: Tensor) -> Attack:
        clean = network(batch.x) if self.min_max else None
        rival = clean.detach() if clean and self.regularizes_attack(batch) else None

        def objective(point: Tensor, output: Output) -> Tensor:
            value = self.attack_objective(output.logits, batch)
            if rival is None:
                return value
            term = REGULARIZERS[self.regularizer].term(output, rival, point, batch.x)
            return value + self.weight(batch) * term

        def climb(point: Tensor, keep: bool) -> tuple[Tensor, Output]:
            gradient, output = network.gradient(
                functools.partial(objective, point), point, mode=self.attack_mode, keep=keep
            )
            if rival and (slope := REGULARIZERS[self.regularizer].image_slope):
                gradient = gradient + self.weight(batch) * slope(output.detach(), rival, point, batch.x)
            return gradient, output

        gradient, at_start = climb(start, self.keeps_start())
        point = self.step(start, gradient, batch.x)
        for _ in range(self.steps - 1):
            point = self.step(point, climb(point, False)[0], batch.x)
        return Attack(start, at_start, gradient, point, clean)

    def fit(self, network: Network, batch: Batch, attack: Attack) -> Outcome:
        if not self._compares_with("clean"):
            x_ref, ref = attack.start, attack.at_start
            before = network.constant(batch.x) if self.gate_reference == "clean" else ref
            adv = network(attack.point)
        else:
            x_ref = batch.x
            ref, adv = (
                (attack.clean, network(attack.point)) if attack.clean else network.each(x_ref, attack.point)
            )
            before = ref
        fitted = ref if self.fit_on == "clean" else adv
        outcome = Outcome(self.cross_entropy(fitted.logits, batch), adv.logits, before.logits)
        if self.regularizer == "none":
            return outcome
        term = REGULARIZERS[self.regularizer].term(adv, ref, attack.point, x_ref)
        return outcome.plus("regularizer", term, self.weight(batch))
