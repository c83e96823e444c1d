"""What a method is given at each step, and after each epoch."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.attacks import Noise
from fastcore_at.errors import InputError
from fastcore_at.kernels.gather import Crop
from fastcore_at.methods.whole import UNDIVIDED, Whole

Time = TypeVar("Time", int, Tensor)


def known(value: int | None, name: str) -> int:
    """A fact about the run, which `train` always knows and a user's own loop must state."""
    if value is None:
        raise InputError(
            f"This method needs to know the run's {name}. Pass {name}= to make_step or make_loss."
        )
    return value


@dataclass(frozen=True)
class Clock(Generic[Time]):
    """Where the run is, counting from 0: integers on the host, and device tensors inside a loss."""

    batches: Time
    batches_per_epoch: int | None = None
    epochs: int | None = None

    @property
    def epoch(self) -> Time:
        return self.batches // known(self.batches_per_epoch, "batches_per_epoch")

    @property
    def batch(self) -> Time:
        """Within the epoch, or within the run if it has no epochs."""
        return self.batches if self.batches_per_epoch is None else self.batches % self.batches_per_epoch

    def epoch_of(self: "Clock[Tensor]", length: int) -> Tensor:
        """The epoch, were the run stretched to `length` epochs. Schedules in a source's epochs use this."""
        return self.epoch.double() * length / known(self.epochs, "epochs")

    def progress(self: "Clock[Tensor]") -> Tensor:
        """The share of the run's batches that are done."""
        total = known(self.batches_per_epoch, "batches_per_epoch") * known(self.epochs, "epochs")
        return self.batches.double() / total

    def has_passed(self: "Clock[Tensor]", share: float) -> Tensor:
        """Whether this share of the run, rounded to whole epochs, is over."""
        return self.epoch >= round(share * known(self.epochs, "epochs"))


@dataclass(frozen=True)
class Mixture:
    """After Mixup or CutMix, `share` of each image is its own, and the rest has the label in `other`."""

    other: Tensor
    share: Tensor


@dataclass(frozen=True)
class Batch:
    x: Tensor
    y: Tensor
    noise: Noise
    index: Tensor | None = None
    """Each sample's place in the training set, where that is known."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """What `Method.create_state` returned. Change it in place."""
    program: str = "main"
    clock: Clock[Tensor] = field(default_factory=lambda: Clock(torch.zeros((), dtype=torch.int64)))
    crop: Crop | None = None
    mixture: Mixture | None = None
    classes: int | None = None
    whole: Whole = UNDIVIDED
    """For sums and means over the batch that feed the state, since `x` may be only a part of it."""

    @property
    def samples(self) -> Tensor:
        if self.index is None:
            raise InputError("This method keeps state for each sample. Call step(x, y, index).")
        return self.index

    def part(self, rows: slice) -> "Batch":
        """Some of the samples of a batch that is not mixed."""
        index = None if self.index is None else self.index[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], index=index, crop=None)

    def rehearsal(self) -> "Batch":
        """The same batch and the same draws to come, with a state whose changes are thrown away."""
        return replace(self, noise=copy.copy(self.noise), state=_Scratch(self.state))

    def labels(self) -> Tensor:
        """As distributions over the classes."""
        return self.targets(self.x.new_empty(len(self.y), known(self.classes, "classes")))

    def targets(self, like: Tensor, confidence: float = 1.0, scale: float = 1.0) -> Tensor:
        """`scale` times a distribution with `confidence` on the label, and the rest shared evenly."""
        rest = scale * (1 - confidence) / (like.shape[1] - 1)

        def for_labels(labels: Tensor) -> Tensor:
            return torch.full_like(like, rest).scatter_(1, labels[:, None], scale * confidence)

        if self.mixture is None:
            return for_labels(self.y)
        return torch.lerp(for_labels(self.mixture.other), for_labels(self.y), self.mixture.share)

    def cross_entropy(self, logits: Tensor, confidence: float = 1.0) -> Tensor:
        """The batch mean. Unlike F.cross_entropy(logits, y), it follows Mixup and CutMix."""
        if confidence == 1 and self.mixture is None:
            return F.cross_entropy(logits, self.y)
        return (logits.log_softmax(1) * self.targets(logits, confidence, -1 / len(logits))).sum()

    def losses(self, logits: Tensor, confidence: float = 1.0) -> Tensor:
        """Each sample's cross-entropy."""
        return (logits.log_softmax(1) * self.targets(logits, confidence, -1)).sum(1)

    def count_correct(self, logits: Tensor) -> Tensor:
        """For logits with any leading dimensions. Mixed images count for each label by its share."""
        predicted = logits.argmax(-1)
        own = (predicted == self.y).sum(-1, dtype=torch.float64)
        if self.mixture is None:
            return own
        return torch.lerp(
            (predicted == self.mixture.other).sum(-1).double(), own, self.mixture.share.double()
        )


class _Scratch(Mapping[str, Any]):
    """Copies each tensor of a state when it is first asked for."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._copies: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._copies:
            value = self._state[name]
            self._copies[name] = value.clone() if isinstance(value, Tensor) else value
        return self._copies[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)


@dataclass(frozen=True)
class Review:
    """What a method is given after each epoch. This is outside any graph, so it may read values."""

    state: Mapping[str, Any]
    means: Mapping[str, float]
    """Of the epoch's metrics."""
    held_out: Iterator[Batch]
    """The same images every time, and none that is trained on."""
    keep: Callable[[], None]
    """Remember the model and the optimiser as they are."""
    revert: Callable[[], None]
    """Go back to what was last kept."""
