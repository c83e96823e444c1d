"""Measurements for plots: accuracy as an attack grows, the loss around an image, and examples."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fastcore_at.attacks import Threat
from fastcore_at.attacks.losses import margins, ranked_targets
from fastcore_at.attacks.oracle import lengths
from fastcore_at.evaluation.judge import Judge
from fastcore_at.evaluation.results import Evaluation
from fastcore_at.evaluation.scoring import evaluate

_ATTACK = "pgd-10"
_EPS_FACTORS = (0, 0.25, 0.5, 1, 1.5, 2)
_STEPS = (1, 2, 5, 10, 20, 50)
_STEP_FACTORS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_GRID, _EXAMPLES, _BATCH = 21, 8, 64


def probe(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The curves and warnings, and the arrays, of a report's `Probe`."""
    eps, norm = threat.eps, threat.norm
    by_steps = evaluate(
        model, x, y, ["clean", *(f"pgd-{steps}" for steps in _STEPS)], eps=eps, norm=norm, keep_examples=True
    )
    known = {(eps, eps / 4): by_steps.accuracy[_ATTACK], (0.0, 0.0): by_steps.accuracy["clean"]}

    def accuracy(radius: float, step: float) -> float:
        if (radius, step) not in known:
            result = evaluate(model, x, y, [_ATTACK], eps=radius, norm=norm, step_size=step)
            known[radius, step] = result.accuracy[_ATTACK]
        return known[radius, step]

    across = 1 if norm == "linf" else x[0].numel() ** 0.5
    radii = [factor * eps for factor in _EPS_FACTORS if factor * eps < across]
    curves = {
        "eps": [[radius, accuracy(radius, radius / 4)] for radius in radii],
        "steps": [[steps, by_steps.accuracy[f"pgd-{steps}"]] for steps in _STEPS],
        "step_size": [[factor * eps, accuracy(eps, factor * eps)] for factor in _STEP_FACTORS],
    }
    judge = Judge(model, x, y)
    with judge.sitting():
        first_right = int(by_steps.correct["clean"].int().argmax())
        arrays = _surface(judge, first_right, threat) | _examples(judge, by_steps)
    return {"curves": curves, "warnings": by_steps.warnings}, arrays


def _surface(judge: Judge, index: int, threat: Threat) -> dict[str, Tensor]:
    """Columns go along the steepest ascent and rows along a random direction, each as far as eps."""
    image, label = judge.images(np.array([index])), judge.labels[index]
    with torch.enable_grad():
        # Twice over, since some models cannot take a batch of one.
        pair = torch.cat([image, image]).requires_grad_()
        loss = cross_entropy(judge.forward(pair), label.repeat(2).to(judge.device))
        ascent = torch.autograd.grad(loss, pair)[0][:1]
    random = torch.randn(image.shape, generator=torch.Generator().manual_seed(0)).to(image)
    ascent, random = (
        each.sign() if threat.norm == "linf" else each / lengths(each, "l2").clamp_min(1e-30)
        for each in (ascent, random)
    )
    offsets = torch.linspace(-threat.eps, threat.eps, _GRID)
    along = offsets.to(image).view(-1, 1, 1, 1) * ascent
    rows = [judge.logits((image + along + float(offset) * random).clamp(0, 1), _BATCH) for offset in offsets]
    logits, labels = torch.cat(rows), label.repeat(_GRID**2)
    return {
        "offsets": offsets,
        "loss": cross_entropy(logits, labels, reduction="none").view(_GRID, _GRID),
        "margin": margins(logits, labels).view(_GRID, _GRID),
    }


def _examples(judge: Judge, result: Evaluation) -> dict[str, Tensor]:
    """The first few images that are right when clean, and that the attack broke."""
    found = result.examples[_ATTACK]
    places = result.correct["clean"][found.index].nonzero()[:_EXAMPLES, 0]
    if not len(places):
        return {}
    index, attacked = found.index[places], found.images[places]
    logits = judge.logits(attacked.to(judge.device), _BATCH)
    return {
        "clean": judge.images(index.numpy()),
        "attacked": attacked,
        "labels": judge.labels[index],
        "guesses": ranked_targets(logits, judge.labels[index], 1)[:, 0],
    }
