"""Signs that a model defeats the attacks without being robust."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from fastcore_at.attacks import Threat
from fastcore_at.attacks.losses import CROSS_ENTROPY
from fastcore_at.attacks.oracle import Oracle
from fastcore_at.evaluation.judge import SMALLEST_BATCH, Judge
from fastcore_at.evaluation.ledger import Record

_PROBED_SAMPLES, _PROBES = 16, 4
# AutoAttack's own threshold, in points.
_MOST_FOR_SQUARE = 0.2
_TOO_HIGH = "The robust scores may be far too high."


def model_warnings(judge: Judge, threat: Threat, gradient_fault: str, batch_size: int) -> list[str]:
    """What shows on a few images, whichever attacks are to run."""
    index = np.arange(max(min(len(judge.x), _PROBED_SAMPLES, batch_size), SMALLEST_BATCH)) % len(judge.x)
    images = judge.images(index)

    def logits(size: int = len(index)) -> Tensor:
        return judge.logits(images, size).nan_to_num(0, 0, 0)

    first, found = logits(), []
    is_random = any((logits() - first).norm() > 1e-4 * first.norm() for _ in range(_PROBES))
    if is_random:
        found.append(
            "The model's outputs are random, even in eval mode, and these attacks do not average over that. "
            f"{_TOO_HIGH}"
        )
    elif (logits(-(-len(index) // 2)) - first).norm() > 1e-3 * first.norm():
        found.append(
            "The model's output for an image depends on the rest of its batch, so the scores mean little. "
            "Does it normalise with the batch's statistics, even in eval mode?"
        )
    if first.min() >= 0 and (first.sum(1) - 1).abs().max() <= 1e-5:
        found.append(
            f"The model's outputs look like a softmax, whose gradients vanish. {_TOO_HIGH} Return the logits."
        )
    if gradient_fault:
        found.append(
            f"The model gives no gradient in its input ({gradient_fault}), so only Square can attack it. "
            f"{_TOO_HIGH} Look for detach(), no_grad() or NumPy in its forward."
        )
    elif not is_random:
        found += _gradient_warnings(judge, threat, images, judge.labels[index].to(judge.device))
    return found


def _gradient_warnings(judge: Judge, threat: Threat, x: Tensor, y: Tensor) -> list[str]:
    def loss(logits: Tensor) -> Tensor:
        return CROSS_ENTROPY.values(logits, y, y)

    oracle = Oracle(judge.forward)
    slope = oracle.slope(loss, x)
    if useless := int((~slope.sound).sum()):
        return [f"The gradient is zero or not finite at {useless} of the first {len(x)} images. {_TOO_HIGH}"]
    # Both ways, so that curvature cancels.
    ahead, behind = (
        loss(oracle.logits(threat.step(x, sign * slope.gradient, x, threat.eps / 8))) for sign in (1, -1)
    )
    if (misled := int((ahead < behind).sum())) > max(len(x) // 8, 1):
        return [
            f"At {misled} of the first {len(x)} images, the loss falls along its own gradient. "
            f"The model's backward pass misleads the attacks. {_TOO_HIGH}"
        ]
    return []


def attack_warnings(records: Mapping[str, Record]) -> list[str]:
    """What shows in the verdicts. `records` are those of this evaluation's attacks, by label."""
    by_gradient = {label: record for label, record in records.items() if not label.startswith("square")}
    found = []
    if count := int(np.any([record.blind & ~record.broken for record in by_gradient.values()], 0).sum()):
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
