"""Settings that several methods' sources share."""

from dataclasses import asdict
from typing import Any

from fastcore_at.methods.attacked import Attacked
from fastcore_at.models.normalization import NORMALIZATIONS

LAW_PAPER = (
    "Jia et al., Revisiting and Exploring Efficient Fast Adversarial Training via LAW: Lipschitz "
    "Regularization and Auto Weight Averaging, 2024"
)

CYCLIC_30: dict[str, Any] = {"schedule": "cyclic", "epochs": 30}

STANDARDIZED: dict[str, Any] = {"cifar10": asdict(NORMALIZATIONS["cifar10"])}
IMAGENET_90: dict[str, Any] = {
    "imagenet": {"epochs": 90, "batch_size": 256, "milestones": (1 / 3, 2 / 3), "weight_decay": 1e-4}
}
"""The usual ResNet-50 schedule. The LAW and LAS papers report ImageNet, but released no settings for it."""

RICE_SVHN: dict[str, Any] = {"lr": 0.01, "step_scale": 1 / 8}

LAS_SMOOTHING: dict[str, Any] = {
    "cifar100": {"smoothing": 0.4},
    "tiny-imagenet": {"smoothing": 0.2, "pad": 0, "flip": False},
}
"""LAS-AT's, with its lack of augmentation on Tiny ImageNet."""

OWN_START: tuple[str, ...] = ("norm", "init", "init_scale")
"""Options that are fixed in a method which makes its own Linf start."""


class FastAtProtocol(Attacked):
    """For the methods whose definition is taken from the FastAT benchmark's code."""

    guesses = (
        "Follows the FastAT benchmark's code, which may differ from the paper. There the schedule moves once "
        "an epoch and the average starts after the first step; here they are each step, and before it."
    )
    recipe = {"schedule": "onecycle", "epochs": 100}

    uniform_smoothing = 0.4
    averaging = "ema"
    ema_decay = 0.9995
