"""GAT and NuAT: fit the clean image, and tie the adversarial output to it."""

import torch
from torch import Tensor

from fastcore_at.methods.batch import Batch, Clock
from fastcore_at.methods.random_starts import FgsmBr
from fastcore_at.options import NonNegative, Positive


class Guided(FgsmBr):
    guesses = (
        "The code repeats the clean pass after the attack, which moves only the running statistics; this "
        "does not. The weight's schedule, given for 100 epochs, stretches with the run."
    )

    attack_mode = "eval"
    min_max: bool = True
    fit_on = "clean"

    def program(self, clock: Clock[int]) -> str:
        return "guided" if self.min_max and clock.batch % 2 else "main"

    def regularizes_attack(self, batch: Batch) -> bool:
        return batch.program == "guided"


class Gat(Guided):
    summary = "Guided adversarial training: a penalty on the probabilities' change, in every other attack too"
    paper = (
        "Sriramanan et al., Guided Adversarial Attack for Evaluating and Enhancing Adversarial Defenses, 2020"
    )
    recipe = {"epochs": 100, "batch_size": 64, "milestones": (0.71, 0.86)}

    regularizer = "guided"
    late_factor: NonNegative = 4.0
    softmax_twice_unguided: bool = False
    """As in the FastAT benchmark: attacks without the penalty hand probabilities to their loss."""

    def attack_objective(self, logits: Tensor, batch: Batch) -> Tensor:
        twice = self.softmax_twice_unguided and not self.regularizes_attack(batch)
        return super().attack_objective(logits.softmax(1) if twice else logits, batch)

    def weight(self, batch: Batch) -> Tensor:
        late = batch.clock.epoch_of(100) > 85
        return (late.to(batch.x.dtype) * (self.late_factor - 1) + 1) * super().weight(batch)


class Nuat(Guided):
    summary = "Nuclear-norm adversarial training: as gat, on the logit change's singular values"
    paper = "Sriramanan et al., Towards Efficient and Effective Adversarial Training, 2021"
    recipe = {
        "epochs": 100,
        "batch_size": 64,
        "schedule": "piecewise",
        "knots": (0, 0.4, 0.8),
        "levels": (0, 1, 0.2),
        "milestones": (0.86, 0.91),
    }

    regularizer = "nuclear"
    full_weight_at: Positive = 0.9
    """The share of the run over which the weight rises from 0."""

    def weight(self, batch: Batch) -> Tensor:
        risen = batch.clock.epoch_of(100) / (100 * self.full_weight_at)
        return torch.clamp(risen, max=1).to(batch.x.dtype) * super().weight(batch)
