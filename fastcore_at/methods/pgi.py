"""FGSM-PGI starts from a stored perturbation. FGSM-PCO adds a blend of two attacks to it."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.kernels.layout import per_sample
from fastcore_at.methods.attacked import Attack, Attacked
from fastcore_at.methods.base import Outcome
from fastcore_at.methods.batch import Batch, Clock
from fastcore_at.methods.network import Network
from fastcore_at.methods.sources import OWN_START
from fastcore_at.methods.state import State, Task, leading_rows, read_images, write_images
from fastcore_at.options import NonNegative, Whole

Prior = Literal["mep", "ep", "bp"]


def batch_normalized(gradient: Tensor, batch: Batch) -> Tensor:
    """Over the L1 norm of the whole batch, as the sources have it. An fp16 overflow counts as 0."""
    gradient = gradient.nan_to_num(0, 0, 0)
    norm = batch.whole.mean(torch.linalg.vector_norm(gradient, 1)).clamp_min(1e-30)
    # The gradient is that of a mean over the samples in hand.
    return gradient / (norm if batch.whole.share == 1 else norm / batch.whole.share)


class PriorStart(Attacked):
    """Starts from the sample's momentum step (mep), its last perturbation (ep) or the last batch's (bp)."""

    fixed = OWN_START

    prior: Prior = "mep"
    prior_momentum: NonNegative = 0.3
    reset_every: Whole = 40
    """In epochs. 0 is never."""
    smoothing = 0.4
    attack_loss = "smoothed"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prior != "mep":
            self.refuse_unused("prior=mep", "prior_momentum")

    def create_state(self, task: Task) -> State:
        if self.prior == "bp":
            return {"start": task.image_for_each_place()}
        return {
            name: task.image_for_each_sample() for name in ("start", "momentum")[: 1 + (self.prior == "mep")]
        }

    def program(self, clock: Clock[int]) -> str:
        resets = (clock.epoch % self.reset_every if self.reset_every else clock.epoch) == 0
        return "reset" if resets and (self.prior != "bp" or clock.batch == 0) else "main"

    def start(self, network: Network, batch: Batch) -> Tensor:
        if batch.program == "reset":
            return batch.noise.around(batch.x, "bernoulli", self.eps, box=False)
        store = batch.state["start"]
        return batch.x + (
            leading_rows(store, batch.x) if self.prior == "bp" else read_images(store, batch.samples)
        )

    def attack(self, network: Network, batch: Batch) -> Attack:
        attack = super().attack(network, batch)
        following = attack.point
        if self.prior == "mep":
            momentum = batch_normalized(attack.gradient, batch)
            if batch.program != "reset":
                momentum.add_(read_images(batch.state["momentum"], batch.samples), alpha=self.prior_momentum)
            write_images(batch.state["momentum"], batch.samples, momentum)
            following = self.step(attack.start, momentum, batch.x)
        if self.prior == "bp":
            torch.sub(following, batch.x, out=leading_rows(batch.state["start"], batch.x))
        else:
            write_images(batch.state["start"], batch.samples, following - batch.x)
        return attack


class Pgi(PriorStart):
    summary = "FGSM-PGI: a stored start (prior=mep, ep or bp) and a penalty on the logits' change"
    paper = "Jia et al., Prior-Guided Adversarial Initialization for Fast Adversarial Training, 2022"
    guesses = (
        "Only mep was released; ep and bp take its settings, and bp resets at an epoch's first batch. "
        "A sample is reset when the epoch reaches it. Tiny ImageNet uses mep too, since the released script "
        "for it does not run. Data without a preset takes CIFAR-10's reset_every."
    )
    presets = {"cifar100": {"reset_every": 10}, "tiny-imagenet": {"reset_every": 10}}

    regularizer = "logit-mse"
    reference = "start"


class Pco(PriorStart):
    summary = "FGSM-PCO: fits a blend of the last attack and this one, weighted by confidence"
    paper = (
        "Wang et al., Preventing Catastrophic Overfitting in Fast Adversarial Training: A Bi-level "
        "Optimization Perspective, 2024"
    )
    guesses = "The running statistics see the start, the attack and the blend, in that order."
    fixed = (
        *OWN_START,
        "regularizer",
        "regularizer_weight",
        "reference",
        "min_max",
        "fit_on",
        "gate_reference",
    )

    prior = "ep"
    reset_every = 0
    amplification: NonNegative = 1.5
    balance_weight: NonNegative = 10.0

    def passes(self) -> tuple[int, int, int]:
        return self.steps + 2, self.steps, 3

    def keeps_start(self) -> bool:
        return True

    def fit(self, network: Network, batch: Batch, attack: Attack) -> Outcome:
        before = attack.at_start.logits
        confidence = (before.softmax(1) * batch.targets(before)).sum(1)
        amplified = torch.lerp(batch.x, attack.point, self.amplification)
        blend = torch.lerp(attack.start, amplified, per_sample(confidence, batch.x))
        adv, blended = (output.logits for output in network.each(attack.point, blend))
        imbalance = (F.mse_loss(adv, before) - F.mse_loss(adv, blended)).abs()
        return Outcome(self.cross_entropy(blended, batch), adv, before).plus(
            "imbalance", imbalance, self.balance_weight
        )
