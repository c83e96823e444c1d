"""Signs that a model defeats the attacks without being robust."""

from collections.abc import Mapping

import numpy as np
import torch

from fastcore_at.evaluation.judge import Judge
from fastcore_at.evaluation.ledger import Record

_PROBED_SAMPLES, _PROBES = 32, 4
# AutoAttack's own threshold, in points.
_MOST_FOR_SQUARE = 0.2
_TOO_HIGH = "The robust scores may be far too high."


def model_warnings(judge: Judge, gradient_fault: str, batch_size: int) -> list[str]:
    """What shows before any attack."""
    images = judge.images(torch.arange(min(len(judge.x), _PROBED_SAMPLES)))
    first, *others = (judge.logits(images, batch_size).nan_to_num(0, 0, 0) for _ in range(_PROBES))
    found = []
    if gradient_fault:
        found.append(
            f"The model gives no gradient in its input ({gradient_fault}), so only Square can attack it. "
            f"{_TOO_HIGH} Look for detach(), no_grad() or NumPy in its forward."
        )
    if any((other - first).norm() > 1e-4 * first.norm() for other in others):
        found.append(
            "The model's outputs are random, even in eval mode, and these attacks do not average over that. "
            f"{_TOO_HIGH}"
        )
    if first.min() >= 0 and (first.sum(1) - 1).abs().max() <= 1e-5:
        found.append(
            f"The model's outputs look like a softmax, whose gradients vanish. {_TOO_HIGH} Return the logits."
        )
    return found


def attack_warnings(records: Mapping[str, Record], has_gradient: bool) -> list[str]:
    """What shows in the verdicts. `records` are those of this evaluation's attacks, by label."""
    by_gradient = {label: record for label, record in records.items() if not label.startswith("square")}
    found = []
    blind = [record.blind & ~record.broken for record in by_gradient.values()]
    if has_gradient and (count := int(np.any(blind, 0).sum())):
        found.append(
            f"The gradient was zero or not finite for {count} of the samples that withstood an attack, "
            f"which is gradient masking. {_TOO_HIGH}"
        )
    # A single step is beaten without any masking.
    iterated = any(not label.startswith("fgsm") for label in by_gradient)
    by_square = [record.broken for label, record in records.items() if label not in by_gradient]
    if iterated and by_square:
        only = np.any(by_square, 0) & ~np.any([record.broken for record in by_gradient.values()], 0)
        if (points := 100 * only.mean()) > _MOST_FOR_SQUARE:
            found.append(
                f"Square broke {int(only.sum())} of the samples ({points:.2f} points) that no gradient "
                f"attack did, which is a sign of gradient masking. {_TOO_HIGH}"
            )
    return found
