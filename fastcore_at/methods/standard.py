"""Training with no attack, as a baseline."""

from fastcore_at.methods.base import GATE_OPTIONS, Method, Outcome
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network


class Standard(Method):
    summary = "No attack; eps only says what validation attacks with"
    paper = "He et al., Deep Residual Learning for Image Recognition, 2016"
    guesses = "It takes pgd's schedule, so that the two differ only in the attack."
    fixed = ("step_scale", "project", "box", *GATE_OPTIONS)

    def passes(self) -> tuple[int, int, int]:
        fits = 1 + bool(self.weight_perturbation)
        return fits, 0, fits

    def loss(self, network: Network, batch: Batch) -> Outcome:
        def fit(batch: Batch) -> Outcome:
            logits = network(batch.x).logits
            return Outcome(self.cross_entropy(logits, batch), logits)

        return self.minimize(network, batch, fit)
