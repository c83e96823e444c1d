"""TRADES and MART: a classification loss, plus the divergence between clean and adversarial outputs."""

import torch
from torch import Tensor

from fastcore_at.errors import InputError
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.multistep import Examples, MultiStep, Scored
from fastcore_at.methods.network import Network
from fastcore_at.options import NonNegative

NOISE_AT_8 = 0.001 / (8 / 255)
"""The start's deviation in units of eps, for the sources whose eps is 8/255."""


class Divergent(MultiStep):
    fitted_batches = 2

    # The sources' step of 0.007 and noise of 0.001, at their eps of 0.031.
    init = "normal"
    init_scale = 1 / 31
    step_scale = 7 / 31
    kl_weight: NonNegative = 6.0

    def weight(self, examples: Examples) -> float | Tensor:
        return self.kl_weight if examples.weight is None else examples.weight


def _divergences(log_p: Tensor, log_q: Tensor) -> Tensor:
    """From logarithms, so that a probability that underflows to 0 adds nothing."""
    return (log_p.exp() * (log_p - log_q)).sum(1)


class Trades(Divergent):
    summary = "Clean cross-entropy plus the KL divergence that ten attack steps can reach"
    paper = "Zhang et al., Theoretically Principled Trade-off between Robustness and Accuracy, 2019"
    guesses = (
        "The code's third pass, which moves only the running statistics, is left out. "
        "In L2 the attack is PGD, not the code's own optimiser."
    )
    recipe = {"epochs": 76, "milestones": (75 / 76,), "weight_decay": 2e-4}
    presets = {
        "mnist": {
            "kl_weight": 1.0,
            "steps": 40,
            "step_scale": 0.01 / 0.3,
            "init_scale": 0.001 / 0.3,
            "epochs": 100,
            "lr": 0.01,
            "milestones": (0.55, 0.75, 0.9),
            "weight_decay": 0.0,
        }
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init == "zero" or not self.init_scale:
            raise InputError("TRADES needs a random init: the divergence has no gradient at the clean image.")

    def passes(self) -> tuple[int, int, int]:
        forward, to_input, to_weights = super().passes()
        return forward + 1, to_input, to_weights

    def targets(self, network: Network, batch: Batch) -> Tensor:
        return network.constant(batch.x, mode=self.attack_mode).logits.softmax(1)

    def score(self, network: Network, batch: Batch, examples: Examples) -> Scored:
        clean, adversarial = (output.logits for output in network.each(batch.x, examples.point))
        divergences = _divergences(clean.log_softmax(1), adversarial.log_softmax(1))
        losses = self.cross_entropies(clean, batch) + self.weight(examples) * divergences
        return Scored(losses, adversarial, clean)


class Mart(Divergent):
    summary = "Adversarial cross-entropy with a margin, and a divergence that stresses misclassified images"
    paper = "Wang et al., Improving Adversarial Robustness Requires Revisiting Misclassified Examples, 2020"
    guesses = "The recipe is the one for ResNet-18."
    recipe = {
        "epochs": 120,
        "lr": 0.01,
        "milestones": (75 / 120, 90 / 120, 100 / 120),
        "weight_decay": 3.5e-3,
    }
    # A mixed image has no one label to have a runner-up to.
    fixed = ("mix",)

    kl_weight = 5.0

    def score(self, network: Network, batch: Batch, examples: Examples) -> Scored:
        clean, adversarial = (output.logits for output in network.each(batch.x, examples.point))
        additions = mart_additions(clean, adversarial, batch.targets(clean), self.weight(examples))
        return Scored(self.cross_entropies(adversarial, batch) + additions, adversarial, clean)


def mart_additions(clean: Tensor, adversarial: Tensor, true: Tensor, weight: float | Tensor) -> Tensor:
    """What MART adds to each sample's adversarial cross-entropy. `true` is one-hot."""
    log_p, q = clean.log_softmax(1), adversarial.softmax(1)
    runner_up = torch.where(true > 0, 0, q).amax(1)
    doubt = 1.0000001 - (log_p * true).sum(1).exp()
    return weight * doubt * _divergences(log_p, (q + 1e-12).log()) - (1.0001 - runner_up + 1e-12).log()
