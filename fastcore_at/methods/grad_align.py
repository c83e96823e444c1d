"""GradAlign: keeps the input gradient pointing the same way all over the ball."""

import torch

from fastcore_at.methods.attacked import Attack
from fastcore_at.methods.base import Outcome
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network
from fastcore_at.methods.ramped import Ramped
from fastcore_at.methods.sources import CYCLIC_30
from fastcore_at.options import NonNegative

# Below this length, the backward pass through the cosine comes near to overflowing fp32.
_SHORTEST = 1e-15


class GradAlign(Ramped):
    summary = "FGSM plus the misalignment of two input gradients; needs a double backward"
    paper = "Andriushchenko and Flammarion, Understanding and Improving Fast Adversarial Training, 2020"
    guesses = (
        "alignment_weight is for eps 8/255. The authors use 0.632 at 12/255, and 2 at 16/255. "
        "A gradient shorter than 1e-15 counts as zero, and its sample is left out."
    )
    recipe = {**CYCLIC_30, "lr": 0.3, "peak_at": 0.4, "cycle_momentum": False}
    presets = {"svhn": {"alignment_weight": 2.5, "epochs": 15, "lr": 0.05, "ramp_until": 5 / 15}}

    alignment_weight: NonNegative = 0.2
    box_noise: bool = False
    """Whether the second gradient's point is kept within [0, 1]."""

    def passes(self) -> tuple[int, int, int]:
        """The double backward costs about two weight-gradient passes."""
        forward, to_input, to_weights = super().passes()
        return forward + 1, to_input + 1, to_weights + 2

    def fit(self, network: Network, batch: Batch, attack: Attack) -> Outcome:
        elsewhere = self.threat.start(batch.x, "uniform", batch.noise, box=self.box_noise)
        second = network.differentiable_gradient(
            lambda out: self.attack_objective(out.logits, batch), elsewhere
        )
        axes = tuple(range(1, second.ndim))
        sizes = [torch.linalg.vector_norm(gradient, dim=axes) for gradient in (attack.gradient, second)]
        counted = (sizes[0] > _SHORTEST) & (sizes[1] > _SHORTEST)
        cosines = (
            (attack.gradient * second).sum(axes) / sizes[0].where(counted, 1) / sizes[1].where(counted, 1)
        )
        misalignment = ((1 - cosines) * counted).sum() / counted.sum().clamp_min(1)
        return super().fit(network, batch, attack).plus("misalignment", misalignment, self.alignment_weight)
