"""The attacks that evaluation offers, by name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastcore_at.attacks import Noise, Start, Threat
from fastcore_at.errors import InputError
from fastcore_at.methods import Network, Output
from fastcore_at.methods.batch import per_sample


def margins(logits: Tensor, y: Tensor) -> Tensor:
    """The true class's lead. A sample is right only if this is above 0, so ties and NaN are wrong."""
    return logits.gather(1, y[:, None])[:, 0] - logits.scatter(1, y[:, None], -torch.inf).amax(1)


def _log_odds_against(logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy is the softplus of this. Its gradient points the same way, and never underflows."""
    return logits.scatter(1, y[:, None], -torch.inf).logsumexp(1) - logits.gather(1, y[:, None])[:, 0]


@dataclass(frozen=True)
class GradientAttack:
    start: Start
    steps: int
    step_size: float
    restarts: int

    def search(self, network: Network, threat: Threat, x: Tensor, y: Tensor, noise: Noise) -> Tensor:
        """For each sample, the iterate with the lowest margin."""

        def loss(output: Output) -> Tensor:
            return _log_odds_against(output.logits, y).sum()

        point = worst = threat.start(x, self.start, noise)
        lowest = x.new_full((len(x),), torch.inf)
        for step in range(self.steps + 1):
            if step < self.steps:
                gradient, output = network.gradient(loss, point, mode="eval")
            else:
                output = network(point)
            margin = margins(output.logits, y).nan_to_num(-torch.inf)
            worst = torch.where(per_sample(margin < lowest, x), point, worst)
            lowest = torch.minimum(lowest, margin)
            if step < self.steps:
                point = threat.step(point, gradient, x, self.step_size)
        return worst


def attack_names(attacks: str | Iterable[str]) -> list[str]:
    given = attacks.split(",") if isinstance(attacks, str) else attacks
    names = list(dict.fromkeys(name.strip().lower() for name in given if name.strip()))
    for name in names or [""]:
        if not re.fullmatch(r"clean|fgsm|pgd-[1-9]\d*", name):
            raise InputError(f"Unknown attack {name!r}. Use clean, fgsm or pgd-N, such as pgd-10.")
    return names


def gradient_attack(name: str, eps: float, step_size: float, restarts: int) -> GradientAttack:
    if name == "fgsm":
        return GradientAttack("zero", 1, eps, 1)
    return GradientAttack("uniform", int(name.removeprefix("pgd-")), step_size, restarts)
