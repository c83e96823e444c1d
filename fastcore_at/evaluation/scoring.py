"""Runs attacks over a set of images, and scores the results on the plain fp32 model."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at.attacks import DEFAULT_EPS, Noise, Threat
from fastcore_at.engine.inputs import check_types, check_values
from fastcore_at.engine.layout import probe
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.errors import InputError
from fastcore_at.evaluation.attacks import attack_names, gradient_attack, margins
from fastcore_at.kernels import make_key
from fastcore_at.kernels.perturb import Norm
from fastcore_at.kernels.proof import full_precision
from fastcore_at.methods import Network
from fastcore_at.models import evaluating
from fastcore_at.options import Count, NonNegative, Whole, convert_all, option_types

# Image values in one batch: what fits the CPU cache, and what fills a GPU.
_BATCH_VALUES = {"cpu": 128 * 3072, "cuda": 512 * 3072}


@dataclass(frozen=True)
class Protocol:
    """How scores were obtained."""

    eps: NonNegative
    norm: Norm
    step_size: NonNegative
    restarts: Count
    seed: Whole
    batch_size: Count


@dataclass(frozen=True)
class Evaluation:
    correct: dict[str, Tensor]
    """By attack, whether each sample was right both clean and under it."""
    labels: Tensor
    protocol: Protocol

    @property
    def accuracy(self) -> dict[str, float]:
        """Percentages of all samples, by attack."""
        return {name: 100 * int(right.sum()) / len(right) for name, right in self.correct.items()}

    @property
    def balanced_accuracy(self) -> dict[str, float]:
        """The mean of the classes' own percentages."""
        sizes = self.labels.bincount()
        weights = 100 / (sizes[self.labels].double() * sizes.count_nonzero())
        return {name: float(weights[right].sum()) for name, right in self.correct.items()}

    @property
    def worst_case(self) -> float:
        """The percentage that no attack broke."""
        return 100 * int(torch.stack(list(self.correct.values())).all(0).sum()) / len(self.labels)

    def to_dict(self) -> dict[str, Any]:
        scores = {"accuracy": self.accuracy, "balanced_accuracy": self.balanced_accuracy}
        how = dataclasses.asdict(self.protocol)
        return {**scores, "worst_case": self.worst_case, "samples": len(self.labels), **how}


def evaluate(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    attacks: str | Iterable[str] = ("clean", "pgd-10"),
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    step_size: float | str | None = None,
    restarts: int = 1,
    seed: int = 0,
    batch_size: int | None = None,
    search: Network | None = None,
    on_progress: Callable[[str, int, int], None] = lambda attack, done, total: None,
) -> Evaluation:
    """Score `model` on images `x` in [0, 1]. Its mode, gradients and statistics are left as they were.

    eps defaults to 8/255 (0.5 for L2) and the step to eps/4. `search` is a faster view of the same model for
    the attacks to climb; every score is still taken on `model`.
    """
    names = attack_names(attacks)
    x, y = torch.as_tensor(x).detach(), torch.as_tensor(y)
    check_types(x, y)
    weight = next(model.parameters(), x)
    device, dtype = weight.device, torch.promote_types(weight.dtype, torch.float32)
    given = {"eps": eps, "norm": norm, "step_size": step_size, "restarts": restarts, "seed": seed}
    protocol = _protocol({**given, "batch_size": batch_size}, x[0].numel(), device)
    threat = Threat(protocol.eps, protocol.norm)
    threat.check_size(x[0].numel())

    with torch.inference_mode(False), torch.no_grad(), full_precision():
        if dtype != weight.dtype:
            model = copy.deepcopy(model).to(dtype)
        layout, classes = probe(model, x[:2].to(device, dtype))
        check_values(x, y, classes)
        plain = ModelNetwork(model, dtype, fuse=False)
        labels = y.to("cpu", torch.int64)

        def survivors(name: str, alive: Tensor, perturb: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
            alive, candidates = alive.clone(), alive.nonzero()[:, 0]
            # A fused network is tuned for each batch size, so it gets only one.
            size, pad = min(protocol.batch_size, len(x)), search is not None and device.type == "cuda"
            for done, index, count in _batches(candidates, size, pad):
                images = x[index].to(device, dtype, memory_format=layout)
                truth = labels[index].to(device)
                alive[index[:count]] = (margins(plain(perturb(images, truth)).logits, truth) > 0)[
                    :count
                ].cpu()
                on_progress(name, done, len(candidates))
            return alive

        with evaluating(model):
            clean = survivors("clean", torch.ones(len(x), dtype=torch.bool), lambda images, _: images)
            correct = dict.fromkeys(names, clean)
            for name in (name for name in names if name != "clean"):
                attack = gradient_attack(name, protocol.eps, protocol.step_size, protocol.restarts)
                noise = Noise(make_key(protocol.seed, 0, device))

                def perturb(images: Tensor, truth: Tensor) -> Tensor:
                    return attack.search(search or plain, threat, images, truth, noise)  # noqa: B023

                for _ in range(attack.restarts):
                    correct[name] = survivors(name, correct[name], perturb)
    return Evaluation(correct, labels, protocol)


def _protocol(given: dict[str, Any], values: int, device: torch.device) -> Protocol:
    chosen = convert_all({key: given[key] for key in given if given[key] is not None}, option_types(Protocol))
    eps = chosen.setdefault("eps", DEFAULT_EPS[chosen["norm"]])
    chosen.setdefault("step_size", eps / 4)
    chosen.setdefault("batch_size", min(max(_BATCH_VALUES[device.type] // values, 32), 512))
    if chosen["norm"] == "linf" and chosen["step_size"] >= 1 > eps:
        raise InputError(
            f"step_size is in the units of [0, 1] pixels. Did you mean {chosen['step_size']:g}/255?"
        )
    return Protocol(**chosen)


def _batches(indices: Tensor, size: int, pad: bool) -> Iterator[tuple[int, Tensor, int]]:
    """How many are done after each batch, its indices, and how many of those are not padding."""
    for start in range(0, len(indices), size):
        index = indices[start : start + size]
        yield start + len(index), index[torch.arange(size) % len(index)] if pad else index, len(index)
