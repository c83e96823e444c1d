"""ELLE: penalises the loss for bending between random points of the ball."""

import torch
from torch import Tensor

from fastcore_at.kernels.layout import per_sample
from fastcore_at.methods.attacked import Attack, Attacked
from fastcore_at.methods.base import Outcome
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network
from fastcore_at.methods.sources import CYCLIC_30
from fastcore_at.methods.state import State, Task
from fastcore_at.options import NonNegative


class Elle(Attacked):
    summary = "FGSM plus a local-linearity error from three forward passes; adaptive=true is ELLE-A"
    paper = (
        "Abad Rocamora et al., Efficient Local Linearity Regularization to Overcome Catastrophic "
        "Overfitting, 2024"
    )
    guesses = (
        "ELLE-A's deviation is the population's. The code's extra clean pass, for logging, is left out. "
        "The default linearity_weight is the authors' for Linf; they give none for L2."
    )
    recipe = CYCLIC_30

    box: bool = False
    adaptive: bool = False
    linearity_weight: NonNegative | None = None
    """None stands for the authors' choice: by eps, or 4000 as the adaptive weight's peak."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linearity_weight is None:
            by_eps = 1000.0 if self.eps <= 8 / 255 else 5000.0 if self.eps <= 20 / 255 else 10000.0
            object.__setattr__(self, "linearity_weight", 4000.0 if self.adaptive else by_eps)

    def passes(self) -> tuple[int, int, int]:
        forward, to_input, to_weights = super().passes()
        return forward + 3, to_input, to_weights + 3

    def create_state(self, task: Task) -> State:
        names = ("weight", "count", "mean", "squares") if self.adaptive else ()
        return {name: task.zeros().double() for name in names}

    def fit(self, network: Network, batch: Batch, attack: Attack) -> Outcome:
        x = batch.x
        first, second = (self.threat.start(x, "uniform", batch.noise, box=self.box) for _ in range(2))
        along = batch.noise.uniform(x, len(x))
        # One pass, so that all three share their batch statistics.
        logits = network(torch.cat((first, second, torch.lerp(first, second, per_sample(along, x))))).logits
        at_first, at_second, between = map(batch.losses, logits.chunk(3))
        error = (between - torch.lerp(at_first, at_second, along)).square().mean()
        weight = batch.state["weight"] if self.adaptive else self.linearity_weight or 0.0
        outcome = super().fit(network, batch, attack).plus("nonlinearity", error, weight)
        if self.adaptive:
            self._adapt(batch.whole.mean(error.detach()), **batch.state)
        return outcome

    def _adapt(self, error: Tensor, weight: Tensor, count: Tensor, mean: Tensor, squares: Tensor) -> None:
        """Jump at an unusually large error, and decay otherwise. The moments are Welford's."""
        surprise = error - mean
        spike = (count > 2) & (surprise > 2 * (squares / count.clamp_min(1)).sqrt())
        weight.copy_(torch.where(spike, self.linearity_weight or 0.0, 0.99 * weight))
        mean.add_(surprise / count.add_(1))
        squares.add_(surprise * (error - mean))
