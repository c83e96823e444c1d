"""Smooth convergence: pulls a reference loss back when it strays from its mean of the previous epoch."""

import torch
from torch import Tensor

from fastcore_at.methods.attacked import Attack
from fastcore_at.methods.base import Outcome
from fastcore_at.methods.batch import Batch, known
from fastcore_at.methods.network import Network
from fastcore_at.methods.pgi import PriorStart
from fastcore_at.methods.sources import FastAtProtocol
from fastcore_at.methods.state import State, Task
from fastcore_at.options import NonNegative


class Smooth(FastAtProtocol):
    paper = "Zhao et al., Fast Adversarial Training with Smooth Convergence, 2023"
    guesses = (
        f"{FastAtProtocol.guesses} The reference loss acts from the third epoch to the last but one, in a "
        "run of any length. rs-cs reuses its pass at the start, which the code repeats."
    )

    smoothing = 0.4
    tolerance: NonNegative = 0.03

    def create_state(self, task: Task) -> State:
        return super().create_state(task) | {
            name: task.zeros().double() for name in ("mean", "total", "count")
        }

    def steadied(self, outcome: Outcome, logits: Tensor, batch: Batch) -> Outcome:
        reference, clock = self.cross_entropy(logits, batch), batch.clock
        mean, total, count = (batch.state[name] for name in ("mean", "total", "count"))
        seen, new_epoch = batch.whole.mean(reference.detach()), clock.batch == 0
        mean.copy_(torch.where(new_epoch, total / count.clamp_min(1), mean))
        total.mul_(~new_epoch).add_(seen, alpha=len(logits))
        count.mul_(~new_epoch).add_(len(logits))
        gap = seen - mean
        active = (
            (gap.abs() > self.tolerance)
            & (clock.epoch >= 2)
            & (clock.epoch < known(clock.epochs, "epochs") - 1)
        )
        return outcome.plus("reference_loss", reference, gap.sign() * active)


class RsCs(Smooth):
    summary = "FGSM-RS-CS: an unprojected step from a uniform start, steadied by the loss at that start"

    init = "uniform"
    project = False
    fixed = ("attack_loss",)

    def keeps_start(self) -> bool:
        return True

    def attack_objective(self, logits: Tensor, batch: Batch) -> Tensor:
        return batch.cross_entropy(logits, 1 - self.uniform_smoothing * (1 - 1 / logits.shape[1]))

    def fit(self, network: Network, batch: Batch, attack: Attack) -> Outcome:
        return self.steadied(super().fit(network, batch, attack), attack.at_start.logits, batch)


class MepCs(Smooth, PriorStart):
    summary = "FGSM-MEP-CS: PGI's stored start, steadied by the clean loss"
    fixed = PriorStart.fixed

    attack_loss = "smoothed"

    def passes(self) -> tuple[int, int, int]:
        forward, to_input, to_weights = super().passes()
        return forward + 1, to_input, to_weights + 1

    def fit(self, network: Network, batch: Batch, attack: Attack) -> Outcome:
        return self.steadied(super().fit(network, batch, attack), network(batch.x).logits, batch)
