"""Runs APGD, FAB and Square through the evaluator, and answers with a batch of images."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastcore_at.attacks import Threat
from fastcore_at.attacks.apgd import APGD
from fastcore_at.compat.cache import cached
from fastcore_at.compat.precision import get_precision
from fastcore_at.engine.inputs import check_types
from fastcore_at.errors import InputError
from fastcore_at.evaluation import Evaluation
from fastcore_at.evaluation.evaluator import Evaluator
from fastcore_at.evaluation.judge import Judge, device_of, unwrapped
from fastcore_at.evaluation.ledger import open_ledger
from fastcore_at.evaluation.protocol import Protocol, read_protocol
from fastcore_at.evaluation.scoring import own_random_numbers, said
from fastcore_at.evaluation.suites import Plan, auto_attack_stage
from fastcore_at.kernels.perturb import Norm
from fastcore_at.kernels.proof import without_autocast
from fastcore_at.models import Normalized

NAME = "suite"
STAGES = ("apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "square")
# More images than this are a test set, not a batch. Their graphs would only hold memory.
_LARGEST_KEPT = 512


@dataclass(frozen=True)
class Stage:
    """An attack's sizes, before the model's classes are known."""

    name: str
    steps: int
    restarts: int = 1
    targets: int = 0
    rho: float = APGD.rising_share

    def plan(self, threat: Threat, classes: int) -> Plan:
        if self.name == "apgd-dlr" and classes < 3:
            raise InputError(f"The DLR loss needs at least 3 classes, and the model has {classes}.")
        share = {"rising_share": self.rho} if self.name.startswith("apgd") else {}
        attack = auto_attack_stage(self.name, threat, classes, steps=self.steps, **share)
        return Plan(self.name, attack, self.restarts, min(self.targets, classes - 1))


class Outcome(NamedTuple):
    images: Tensor
    """On the device of the clean ones. A sample that is wrong when clean, or that resists, is unchanged."""
    result: Evaluation

    def share(self, name: str = NAME) -> float:
        """Of the samples that are right under the suite, or when "clean"."""
        return int(self.result.correct[name].sum()) / len(self.images)

    def lines(self) -> list[str]:
        return [
            f"initial accuracy: {self.share('clean'):.2%}",
            *(
                f"robust accuracy after {stage.attack.upper()}: {stage.survivors / len(self.images):.2%}"
                for stage in self.result.stages[NAME]
            ),
            f"robust accuracy: {self.share():.2%}",
        ]


def refuse_eot(eot_iter: int) -> None:
    if eot_iter != 1:
        raise InputError(
            f"eot_iter={eot_iter} is not supported: these attacks do not average over a model's randomness. "
            "Use the original for a randomised defence."
        )


def run_suite(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    stages: Sequence[Stage],
    eps: float,
    norm: Norm,
    seed: int | None,
    *,
    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None,
    resume: Path | None = None,
) -> Outcome:
    """Each stage attacks the survivors of the one before. `statistics` normalise the model's inputs.

    A seed of None is the clock.
    """
    check_types(x, y)
    model, x = unwrapped(model), x.detach()
    device, threat = device_of(model, x), Threat(eps, norm)
    seed = (time.time_ns() if seed is None else int(seed)) % 2**32
    precision = get_precision() if device.type == "cuda" else "fp32"
    protocol = read_protocol({"eps": eps, "norm": norm, "precision": precision}, x[0].numel())

    def build(network: nn.Module, _: object = None) -> Evaluator:
        if statistics:
            network = Normalized(network, *statistics).to(device)
        evaluator = Evaluator(Judge(network, x, y), protocol)
        said(evaluator.doubts())
        return evaluator

    def planner(name: str, _: Protocol, classes: int) -> list[Plan]:
        return [stage.plan(threat, classes) for stage in stages if name == NAME]

    # Batches of about one size share their slots.
    key = tuple(stages), protocol, statistics, x.shape[1:], x.dtype, (len(x) - 1).bit_length()
    with torch.inference_mode(False), without_autocast(), own_random_numbers(seed, device):
        kept = cached(model, x, device, key, build) if len(x) <= _LARGEST_KEPT else None
        evaluator = kept or build(model)
        evaluator.reseed(seed)
        evaluator.judge.take(x, y)
        ledger = open_ledger(resume, evaluator.judge, evaluator.protocol, keeps_examples=True)
        result = evaluator.run(["clean", NAME], ledger, lambda progress: None, planner=planner)
        said(result.warnings)
        index, found = result.examples[NAME]
        images = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
        images[index.to(x.device)] = found.to(images)
    return Outcome(images, result)
