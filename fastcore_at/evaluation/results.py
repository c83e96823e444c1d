"""What an evaluation reports, while it runs and at its end."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcore_at.evaluation.protocol import Protocol

# The normal quantile of a two-sided 95% interval.
_Z = 1.959963984540054


@dataclass(frozen=True)
class Progress:
    attack: str
    stage: str
    done: int
    """Out of `total` units of this stage's work. What a success makes needless counts as done."""
    total: int
    survivors: int
    samples: int


@dataclass(frozen=True)
class Stage:
    """One attack of a suite. A sample gets `restarts` runs of `steps` for each target, or just so many."""

    attack: str
    steps: int
    restarts: int
    targets: int
    survivors: int


class Examples(NamedTuple):
    """A misclassified image for each sample that is not correct. One wrong when clean is unchanged."""

    index: Tensor  # type: ignore[assignment]
    images: Tensor


@dataclass(frozen=True)
class Evaluation:
    correct: dict[str, Tensor]
    """By attack, whether each sample was right both clean and under it."""
    labels: Tensor
    protocol: Protocol
    stages: dict[str, list[Stage]] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    """What each attack may be called in print."""
    examples: dict[str, Examples] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """Reasons to think that the scores are too high."""
    reference: dict[str, str] | None = None
    """The package that ran aa-reference."""

    def __repr__(self) -> str:
        return f"Evaluation(accuracy={self.accuracy}, samples={len(self.labels)}, warnings={self.warnings})"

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

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Wilson's 95% interval round each accuracy. It covers the choice of samples, not a weak attack."""
        return {name: _wilson(int(right.sum()), len(right)) for name, right in self.correct.items()}

    def to_dict(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "worst_case": self.worst_case,
            "intervals": {name: list(ends) for name, ends in self.intervals.items()},
            "stages": {name: list(map(dataclasses.asdict, each)) for name, each in self.stages.items()},
            "titles": self.titles,
            "warnings": self.warnings,
            "reference": self.reference,
            "samples": len(self.labels),
            **dataclasses.asdict(self.protocol),
        }


def _wilson(right: int, samples: int) -> tuple[float, float]:
    def lower(count: int) -> float:
        spread = _Z * (count * (samples - count) / samples + _Z**2 / 4) ** 0.5
        return 100 * (count + _Z**2 / 2 - spread) / (samples + _Z**2) if count else 0.0

    return lower(right), 100 - lower(samples - right)
