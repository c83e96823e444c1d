"""The shape of the multi-step methods: many steps away from a target, then a loss for each sample."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from fastcore_at.attacks import Start
from fastcore_at.attacks.multistep import Mode, Move, away_from, climb
from fastcore_at.methods.base import Method, Outcome
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network
from fastcore_at.options import Count, NonNegative

OWN_STEPS = ("steps", "step_scale", "project", "box", "attack_mode")
"""Options that are fixed in a method which plans each sample's attack."""


@dataclass(frozen=True)
class Examples:
    point: Tensor
    first_logits: Tensor
    """At the attack's start."""
    weight: Tensor | None = None
    """Each sample's own weight for the loss's second term, where a strategy has chosen one."""


class Scored(NamedTuple):
    losses: Tensor
    logits: Tensor
    reference_logits: Tensor


class MultiStep(Method):
    """PGD-AT with an eval-mode attack. A subclass overrides `targets`, `mover`, `attack` or `score`."""

    fitted_batches: ClassVar[int] = 1

    init: Start = "uniform"
    init_scale: NonNegative = 1.0
    steps: Count = 10
    step_scale = 0.25
    attack_mode: Mode = "eval"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init == "zero":
            self.refuse_unused("a random init", "init_scale")

    def mean_steps(self) -> int:
        return self.steps

    def passes(self) -> tuple[int, int, int]:
        fits = self.fitted_batches * (1 + bool(self.weight_perturbation))
        return self.mean_steps() + fits, self.mean_steps(), fits

    def loss(self, network: Network, batch: Batch) -> Outcome:
        return self.fit(network, batch, self.attack(network, batch))

    def start(self, batch: Batch) -> Tensor:
        # The sources leave a normal start unclipped.
        box = self.box and self.init != "normal"
        return self.threat.start(batch.x, self.init, batch.noise, self.init_scale, box)

    def targets(self, network: Network, batch: Batch) -> Tensor:
        """The distributions that the attack drives the network's away from."""
        return batch.labels()

    def mover(self, batch: Batch) -> Move:
        """The rule for one attack's steps."""
        return lambda point, gradient, _: self.step(point, gradient, batch.x)

    def attack(self, network: Network, batch: Batch) -> Examples:
        slope, start = away_from(self.targets(network, batch)), self.start(batch)
        return Examples(*climb(network, slope, start, self.steps, self.mover(batch), self.attack_mode))

    def score(self, network: Network, batch: Batch, examples: Examples) -> Scored:
        logits = network(examples.point).logits
        return Scored(self.cross_entropies(logits, batch), logits, examples.first_logits)

    def cross_entropies(self, logits: Tensor, batch: Batch) -> Tensor:
        return batch.losses(logits, self.confidence(logits.shape[1]))

    def fit(self, network: Network, batch: Batch, examples: Examples) -> Outcome:
        def mean_loss(batch: Batch) -> Outcome:
            losses, logits, reference_logits = self.score(network, batch, examples)
            return Outcome(losses.mean(), logits, reference_logits)

        return self.minimize(network, batch, mean_loss)
