"""Methods that differ only in their start, their step and their number of steps."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fastcore_at.kernels.layout import per_sample
from fastcore_at.methods.attacked import Attack, Attacked
from fastcore_at.methods.batch import Batch, Clock, known
from fastcore_at.methods.network import Network
from fastcore_at.methods.ramped import Ramped
from fastcore_at.methods.sources import (
    CYCLIC_30,
    IMAGENET_90,
    LAS_SMOOTHING,
    LAW_PAPER,
    RICE_SVHN,
    STANDARDIZED,
    FastAtProtocol,
)
from fastcore_at.options import Share


class Fgsm(Attacked):
    summary = "One sign step from the clean image; it overfits catastrophically"
    paper = "Goodfellow et al., Explaining and Harnessing Adversarial Examples, 2015"


class FgsmNr(Attacked):
    summary = "A step of eps/2 from a normal start"
    paper = LAW_PAPER

    init = "normal"
    init_scale = 0.5
    step_scale = 0.5


class FgsmBr(Attacked):
    summary = "A step of eps from a Bernoulli start; the base of the LAW paper's ablations"
    paper = LAW_PAPER
    guesses = (
        "The paper's ablations have no released code. Mixup and CutMix draw one share a batch from U(0, 1), "
        "ema_decay is 0.999, and the guided and nuclear weights are those of gat and nuat."
    )

    init = "bernoulli"
    init_scale = 0.5


class FgsmRs(Attacked):
    summary = "A step of 1.25 eps from a uniform start, on a short cyclic schedule"
    paper = "Wong et al., Fast is better than free: Revisiting adversarial training, 2020"
    recipe = {"schedule": "cyclic", "epochs": 15}
    presets = {
        **STANDARDIZED,
        # Crops of 128, 224 and 288 pixels, in batches of 512, 224 and 128.
        "imagenet": {
            "image_size": 288,
            "batch_size": 128,
            "phase_ends": (6 / 15, 12 / 15),
            "phase_sizes": (128 / 288, 224 / 288),
            "phase_batches": (4, 1.75),
            "schedule": "piecewise",
            "lr": 0.4,
            "knots": (0, 1 / 15, 6 / 15, 12 / 15, 1),
            "levels": (0, 1, 0.1, 0.01, 0.001),
            "milestones": (),
            "cycle_momentum": False,
            "weight_decay": 1e-4,
            "decay_norms": False,
        },
    }

    init = "uniform"
    step_scale = 1.25


class NFgsm(Ramped):
    summary = "Noise of 2 eps and a step of eps, with no projection"
    paper = "de Jorge et al., Make Some Noise: Reliable and Efficient Single-Step Adversarial Training, 2022"
    recipe = CYCLIC_30
    presets = {**STANDARDIZED, "svhn": {"lr": 0.05, "peak_at": 0.4, "ramp_until": 5 / 30}}

    init = "uniform"
    init_scale = 2.0
    project = False


class Pgd(Attacked):
    summary = "Ten steps of eps/4 from a uniform start"
    paper = "Madry et al., Towards Deep Learning Models Resistant to Adversarial Attacks, 2018"
    guesses = "The 110-epoch form of Rice et al.'s recipe, without the two extra passes of their loop."
    presets = {**IMAGENET_90, "svhn": RICE_SVHN}

    init = "uniform"
    step_scale = 0.25
    steps = 10
    cheap_until: Share = 0.0
    """For this share of the epochs, the attack is FGSM-RS's one step."""

    def program(self, clock: Clock[int]) -> str:
        is_early = self.cheap_until and clock.epoch < round(self.cheap_until * known(clock.epochs, "epochs"))
        return "cheap" if is_early else "main"

    def attack(self, network: Network, batch: Batch) -> Attack:
        is_cheap = batch.program == "cheap"
        attacker = replace(self, steps=1, step_scale=FgsmRs.step_scale) if is_cheap else self
        return Attacked.attack(attacker, network, batch)


class PgdSmoothed(Pgd):
    summary = "A control for las-at: pgd with the same label smoothing"
    presets = {**LAS_SMOOTHING, **IMAGENET_90}

    smoothing = 0.3


class ZeroGrad(FastAtProtocol):
    summary = "A step of 2 eps that leaves out each image's smallest gradients"
    paper = (
        "Golgooni et al., ZeroGrad: Mitigating and Explaining Catastrophic Overfitting in FGSM Adversarial "
        "Training, 2021"
    )
    presets = {"cifar100": {"quantile": 0.45}}

    init = "uniform"
    step_scale = 2.0
    quantile: Share = 0.35

    def step(self, point: Tensor, gradient: Tensor, x: Tensor) -> Tensor:
        size = gradient.abs()
        rows = size.movedim(1, -1).flatten(1)
        threshold = rows.kthvalue(math.ceil(self.quantile * (rows.shape[1] - 1)) + 1).values
        return super().step(point, torch.where(size < per_sample(threshold, x), 0, gradient), x)
