"""A one-step attack that grows from nothing, as the authors of N-FGSM and GradAlign train on SVHN."""

from dataclasses import replace

import torch

from fastcore_at.errors import InputError
from fastcore_at.methods.attacked import Attack, Attacked
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network
from fastcore_at.options import Share


class Ramped(Attacked):
    ramp_until: Share = 0.0
    """Over this share of the run, the start's noise and the step rise from 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ramp_until and self.steps > 1:
            raise InputError("ramp_until is for an attack of one step. Set ramp_until=0 to take more.")

    def attack(self, network: Network, batch: Batch) -> Attack:
        if not self.ramp_until:
            return super().attack(network, batch)
        x = batch.x
        strength = (batch.clock.progress() / self.ramp_until).clamp_max(1).to(x.dtype)
        start = torch.lerp(x, replace(self, box=False).start(network, batch), strength)
        attack = self.attack_from(network, batch, start.clamp(0, 1) if self.box else start)
        size = strength * (self.step_scale * self.eps)
        return replace(
            attack, point=self.threat.step(attack.start, attack.gradient, x, size, self.project, self.box)
        )
