"""Training on a projected gradient attack from a random start: PGD-AT, and FGSM-RS as its one-step case."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch.nn import functional as F

from fastcore_at.methods.base import Batch, Method, Outcome
from fastcore_at.methods.network import Network
from fastcore_at.options import Count, NonNegative


@dataclass(frozen=True, kw_only=True)
class Pgd(Method):
    summary: ClassVar[str] = "PGD adversarial training, on the 110-epoch schedule"
    paper: ClassVar[str] = "Madry et al., Towards Deep Learning Models Resistant to Adversarial Attacks, 2018"

    step_scale: NonNegative = 0.25
    steps: Count = 10

    def passes(self) -> tuple[int, int, int]:
        return self.steps + 1, self.steps, 1

    def loss(self, network: Network, batch: Batch) -> Outcome:
        point, outputs = self.start(batch), []
        for _ in range(self.steps):
            point, output = self.attack_step(
                network, batch, point, lambda out: F.cross_entropy(out.logits, batch.y)
            )
            outputs.append(output)
        logits = network(point).logits
        return Outcome(self.cross_entropy(logits, batch.y), logits, outputs[0].logits)


@dataclass(frozen=True, kw_only=True)
class FgsmRs(Pgd):
    summary: ClassVar[str] = "One sign step of 1.25 eps from a uniform start, on a short cyclic schedule"
    paper: ClassVar[str] = "Wong et al., Fast is better than free: Revisiting adversarial training, 2020"
    recipe: ClassVar[dict[str, Any]] = {"schedule": "cyclic", "epochs": 15}
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "cifar10": {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}
    }

    step_scale: NonNegative = 1.25
    steps: Count = 1
