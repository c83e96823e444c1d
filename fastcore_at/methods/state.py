"""What a method can keep between steps: tensors, an image for each sample, and networks of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fastcore_at.attacks import Noise
from fastcore_at.errors import InputError
from fastcore_at.methods.batch import known
from fastcore_at.methods.learners import AdamLearner, Learner
from fastcore_at.methods.whole import UNDIVIDED, Whole


@dataclass(frozen=True)
class Task:
    """What a method needs to size its state."""

    shape: tuple[int, ...]
    classes: int
    batch_size: int
    noise: Noise
    dtype: torch.dtype = torch.float32
    features: int | None = None
    samples: int | None = None
    pad: int = 0
    whole: Whole = UNDIVIDED
    by_sample: list[Tensor] = field(default_factory=list)
    by_place: list[Tensor] = field(default_factory=list)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.noise.key.device, dtype=self.dtype)

    def images(self, count: int) -> Tensor:
        """`count` blank images, channels-last as batches are."""
        return self.zeros(count, *self.shape[1:], self.shape[0]).movedim(-1, 1)

    def for_each_sample(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A row for each training sample. A step may change only the rows of `batch.samples`."""
        self.by_sample.append(self.zeros(known(self.samples, "samples"), *shape).to(dtype or self.dtype))
        return self.by_sample[-1]

    def image_for_each_sample(self) -> Tensor:
        return self.for_each_sample(*self.shape[1:], self.shape[0]).movedim(-1, 1)

    def image_for_each_place(self) -> Tensor:
        """For what each place in a batch hands on to the same place in the next."""
        self.by_place.append(self.images(self.batch_size))
        return self.by_place[-1]

    def learner(self, module: nn.Module, lr: float, weight_decay: float = 0.0) -> AdamLearner:
        return AdamLearner(self.placed(module), lr, weight_decay, self.whole)

    def placed(self, module: nn.Module) -> nn.Module:
        return module.to(self.noise.key.device, self.dtype)


def read_images(store: Tensor, rows: Tensor) -> Tensor:
    """`store[rows]`, still channels-last."""
    return store.movedim(1, -1).index_select(0, rows).movedim(-1, 1)


def write_images(store: Tensor, rows: Tensor, images: Tensor) -> None:
    store.movedim(1, -1).index_copy_(0, rows, images.movedim(1, -1))


def leading_rows(store: Tensor, x: Tensor) -> Tensor:
    """The part of a batch-sized store that a batch, perhaps a short one, uses."""
    if len(x) > len(store):
        raise InputError(
            f"This method's state holds {len(store)} images, as the first batch did, not {len(x)}."
        )
    return store[: len(x)]


State = dict[str, Tensor | Learner]


def tensors_of(state: Mapping[str, Tensor | Learner]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Learner):
            tensors |= {f"{name}.{key}": tensor for key, tensor in value.tensors().items()}
        elif isinstance(value, Tensor):
            tensors[name] = value
        else:
            raise InputError(f"The method's state {name!r} must be a tensor, or come from task.learner().")
    return tensors
