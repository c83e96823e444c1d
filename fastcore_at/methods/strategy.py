"""The space of LAS's strategies: heads over whole numbers, draws from them, and the epoch's tallies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcore_at.attacks import Noise
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.state import State, Task


class Head(NamedTuple):
    """Chooses `unit` times a whole number from `low` to `high`."""

    low: int
    high: int
    unit: float = 1

    @property
    def values(self) -> list[float]:
        return [number * self.unit for number in range(self.low, self.high + 1)]


@dataclass(frozen=True)
class Choice:
    values: Mapping[str, Tensor]
    """For each head, each sample's."""
    chosen: Tensor
    """1 in the columns of the logits that were drawn."""
    log_probabilities: Tensor
    """Of every column, within its head."""

    def log_probability(self) -> Tensor:
        return (self.chosen * self.log_probabilities).sum(1)


class Heads:
    """The heads share one row of logits, in order."""

    def __init__(self, heads: Mapping[str, Head]) -> None:
        self._heads = heads
        self._sizes = [len(head.values) for head in heads.values()]
        self.width = sum(self._sizes)

    def _split(self, columns: Tensor) -> dict[str, Tensor]:
        return dict(zip(self._heads, columns.split(self._sizes, -1), strict=True))

    def draw(self, logits: Tensor, noise: Noise) -> Choice:
        """The largest of each head's logits plus Gumbel noise is a draw from its softmax."""
        scores = logits.detach() - noise.uniform(logits, *logits.shape).log_().neg_().log_()
        chosen, values = torch.zeros_like(scores), {}
        marks = self._split(chosen)
        for name, part in self._split(scores).items():
            action, head = part.argmax(1), self._heads[name]
            marks[name].scatter_(1, action[:, None], 1.0)
            values[name] = action.to(logits.dtype).add_(head.low).mul_(head.unit)
        logarithms = torch.cat([part.log_softmax(1) for part in self._split(logits).values()], 1)
        return Choice(values, chosen, logarithms)

    def tallies(self, task: Task) -> State:
        return {name: task.zeros(self.width).double() for name in ("chosen", "entropy")}

    def tally(self, choice: Choice, batch: Batch) -> None:
        logarithms, total = choice.log_probabilities, batch.whole.sum
        batch.state["chosen"].add_(total(choice.chosen.sum(0)))
        batch.state["entropy"].sub_(total((logarithms.exp() * logarithms).sum(0)))

    def report(self, state: Mapping[str, Any], shown: Choice | None) -> dict[str, Any]:
        """Each head's histogram and mean entropy since the last report, and its choices for `shown`."""
        counts, entropies = self._split(state["chosen"]), self._split(state["entropy"])
        report: dict[str, dict[str, Any]] = {}
        for name, head in self._heads.items():
            entropy = float(entropies[name].sum() / counts[name].sum())
            report[name] = {
                "values": head.values,
                "counts": counts[name].round().long().tolist(),
                "entropy": entropy,
            }
            if shown is not None:
                odds = self._split(shown.log_probabilities)[name].exp()
                drawn = self._split(shown.chosen)[name].argmax(1).tolist()
                report[name]["drawn"] = [head.values[action] for action in drawn]
                report[name]["expected"] = (odds * odds.new_tensor(head.values)).sum(1).tolist()
        state["chosen"].zero_()
        state["entropy"].zero_()
        return report
