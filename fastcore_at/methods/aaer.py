"""AAER: penalises abnormal examples, those whose loss the attack lowered."""

from torch import Tensor

from fastcore_at.methods.attacked import Attack
from fastcore_at.methods.base import Outcome
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network
from fastcore_at.methods.random_starts import FgsmRs
from fastcore_at.methods.sources import CYCLIC_30, STANDARDIZED
from fastcore_at.options import NonNegative


class Aaer(FgsmRs):
    summary = "FGSM-RS plus a penalty on the samples whose loss the attack lowered"
    paper = (
        "Lin et al., Eliminating Catastrophic Overfitting Via Abnormal Adversarial Examples "
        "Regularization, 2023"
    )
    guesses = (
        "As in the released CIFAR code, the loss-gap term has no gradient, so loss_gap_weight changes only "
        "the logged loss. The weights are for eps 8/255."
    )
    recipe = CYCLIC_30
    presets = {**STANDARDIZED, "cifar100": {"loss_gap_weight": 3.5}}

    loss_gap_weight: NonNegative = 2.5
    variation_weight: NonNegative = 1.5
    variation_cap: NonNegative = 0.0
    """0 is none."""

    def fit(self, network: Network, batch: Batch, attack: Attack) -> Outcome:
        outcome, before = super().fit(network, batch, attack), attack.at_start.logits.detach()
        drop = batch.losses(before) - batch.losses(outcome.logits.detach())
        abnormal = (drop > 0).to(drop.dtype)
        variation = (outcome.logits - before).square().sum(1)
        excess = (_mean(variation, abnormal) - _mean(variation.detach(), 1 - abnormal)).relu()
        excess = excess.clamp(max=self.variation_cap) if self.variation_cap else excess
        penalty = self.loss_gap_weight * _mean(drop, abnormal) + self.variation_weight * excess
        share = abnormal.mean()
        return outcome.plus("abnormality", penalty * share * (share < 1), 1.0)


def _mean(values: Tensor, chosen: Tensor) -> Tensor:
    return (values * chosen).sum() / chosen.sum().clamp_min(1)
