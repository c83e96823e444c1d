"""Friendly AT and DART: each sample's attack stops once it is strong enough."""

import torch
from torch import Tensor

from fastcore_at.attacks import Start
from fastcore_at.attacks.multistep import Move
from fastcore_at.kernels.layout import per_sample
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.multistep import MultiStep
from fastcore_at.options import NonNegative, Share, Whole

_HALVED_AT = 110 / 120


class Friendly(MultiStep):
    summary = "Stops each sample's attack a few steps after it is misclassified"
    paper = "Zhang et al., Attacks Which Do Not Kill Training Make Adversarial Learning Stronger, 2020"
    guesses = "The cross-entropy form. The delay's schedule, given for 120 epochs, stretches with the run."
    recipe = {
        "epochs": 120,
        "schedule": "piecewise",
        "milestones": (60 / 120, 90 / 120),
        "knots": (_HALVED_AT - 1e-9, _HALVED_AT),
        "levels": (1, 0.5),
        "cycle_momentum": False,
        "weight_decay": 2e-4,
    }
    # A mixed image has no one label to be misclassified against.
    fixed = ("mix",)

    step_scale = 7 / 31
    noise_scale: NonNegative = 1 / 31
    delay: Whole = 0
    """Tau: how many misclassified points are stepped from."""
    delay_rises: tuple[Share, ...] = (50 / 120, 90 / 120)
    """It rises by one after each of these shares of the run."""

    def mover(self, batch: Batch) -> Move:
        spare = torch.full_like(batch.y, self.delay)
        for share in self.delay_rises:
            spare += batch.clock.has_passed(share)
        noise: Start = "normal" if self.noise_scale else "zero"

        def move(point: Tensor, gradient: Tensor, logits: Tensor) -> Tensor:
            spare.add_(logits.argmax(1) != batch.y, alpha=-1)
            shaken = self.threat.start(point, noise, batch.noise, self.noise_scale, box=False)
            return torch.where(per_sample(spare >= 0, point), self.step(shaken, gradient, batch.x), point)

        return move


class Dart(MultiStep):
    summary = (
        "Stops each sample's attack when it is near enough to stationary, by a threshold that falls to 0"
    )
    paper = "Wang et al., On the Convergence and Robustness of Adversarial Training, 2019"
    guesses = (
        "The criterion is taken from the clean image, and the losses are not weighted. The threshold's "
        "schedule, given for 120 epochs, stretches with the run. Images are shifted but not rotated."
    )
    recipe = {"epochs": 120, "lr": 0.01, "lr_decay": 1e-4, "milestones": (60 / 120, 100 / 120)}
    presets = {name: {"pad": 0.2} for name in ("cifar10", "cifar100", "tiny-imagenet")}

    threshold: NonNegative = 0.5

    def mover(self, batch: Batch) -> Move:
        x, dual = batch.x, 1 if self.norm == "linf" else 2
        threshold = (1 - batch.clock.epoch_of(120) / 100).clamp_(min=0).to(x.dtype) * self.threshold
        axes, sizes, steps = tuple(range(1, x.ndim)), x.new_full((len(x),), self.step_scale * self.eps), 0

        def move(point: Tensor, gradient: Tensor, logits: Tensor) -> Tensor:
            nonlocal steps
            if steps:
                # FOSC: what a linear loss could still gain inside the ball.
                reach = self.eps * torch.linalg.vector_norm(gradient, dual, axes)
                sizes.mul_(reach - ((point - x) * gradient).sum(axes) > threshold)
            steps += 1
            return self.threat.step(point, gradient, x, sizes, self.project, self.box)

        return move
