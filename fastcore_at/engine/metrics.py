"""A step's scalars, and their sums, kept on the device."""

import torch
from torch import Tensor

from fastcore_at.errors import InputError
from fastcore_at.methods import Batch, Outcome

_CAPACITY = 32


def outcome_of(result: object) -> Outcome:
    if not isinstance(result, Outcome):
        raise InputError(f"A method's loss must return an Outcome, not {type(result).__name__}.")
    if not isinstance(result.loss, Tensor) or result.loss.numel() != 1:
        raise InputError("A method's loss must be a tensor with one value. Take the mean over the batch.")
    return result


def measure(outcome: Outcome, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The counts of right answers under the attack and before it, and the step's metrics."""
    named = (("accuracy", outcome.logits), ("reference_accuracy", outcome.reference_logits))
    logits = {name: values for name, values in named if values is not None}
    correct = batch.count_correct(torch.stack(list(logits.values())))
    accuracies = dict(zip(logits, correct * (100 / len(batch.y)), strict=True))
    return correct, {"loss": outcome.loss, **accuracies, **outcome.metrics}


class Metrics:
    def __init__(self, device: torch.device) -> None:
        self.names: list[str] = []
        self.latest, self.sums = (
            torch.zeros(_CAPACITY, dtype=torch.float64, device=device) for _ in range(2)
        )
        self.samples = torch.zeros((), dtype=torch.int64, device=device)

    def record(self, values: dict[str, Tensor], samples: int) -> None:
        self.names = self.names or list(values)
        if list(values) != self.names or len(values) > _CAPACITY:
            raise InputError(f"A method must report the same metrics, at most {_CAPACITY}, at every step.")
        self.latest[: len(values)].copy_(
            torch.stack([value.detach().reshape(()) for value in values.values()])
        )
        self.sums.add_(self.latest, alpha=samples)
        self.samples.add_(samples)

    def last_step(self) -> dict[str, Tensor]:
        """Device scalars that no later step overwrites."""
        return dict(zip(self.names, self.latest[: len(self.names)].clone(), strict=True))

    def means(self) -> Tensor:
        """Since the last reset, in the order of `names`."""
        return self.sums[: len(self.names)] / self.samples

    def read(self) -> dict[str, float]:
        """The means by name. Waits for the device."""
        return dict(zip(self.names, self.means().tolist(), strict=True))

    def reset(self) -> None:
        self.sums.zero_()
        self.samples.zero_()
