"""FGSM-CKPT: trains on the first of a few points along the step that fools the network."""

import dataclasses

import torch

from fastcore_at.kernels.layout import per_sample
from fastcore_at.methods.attacked import Attack
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network
from fastcore_at.methods.random_starts import FgsmRs
from fastcore_at.methods.sources import CYCLIC_30
from fastcore_at.options import Count


class Ckpt(FgsmRs):
    summary = "FGSM-RS, shortened for each sample to the first checkpoint that is misclassified"
    paper = "Kim et al., Understanding Catastrophic Overfitting in Single-step Adversarial Training, 2021"
    guesses = "The attack runs in eval mode, as the source's attack library is thought to set it."
    recipe = {**CYCLIC_30, "lr": 0.3}
    presets = {}
    # A mixed image has no one label to be misclassified against.
    fixed = ("mix",)

    attack_mode = "eval"
    checkpoints: Count = 3

    def passes(self) -> tuple[int, int, int]:
        forward, to_input, to_weights = super().passes()
        return forward + self.checkpoints - 1, to_input, to_weights

    def attack(self, network: Network, batch: Batch) -> Attack:
        attack, x = super().attack(network, batch), batch.x
        logits = attack.at_start.logits.detach()
        if inner := [torch.lerp(x, attack.point, j / self.checkpoints) for j in range(1, self.checkpoints)]:
            logits = torch.cat((logits, network.constant(torch.cat(inner), mode="eval").logits))
        right = logits.argmax(1).view(self.checkpoints, -1) == batch.y
        share = right.cumprod(0).sum(0).to(x.dtype) / self.checkpoints
        return dataclasses.replace(attack, point=torch.lerp(x, attack.point, per_sample(share, x)))
