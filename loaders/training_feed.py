"""What every loader is to a training step: batches that are gathered and augmented on the device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastcore_at.errors import InputError
from fastcore_at.kernels import auto_augment
from fastcore_at.kernels.gather import Crop, gather_crops
from fastcore_at.loaders.order import Order

# Far above the streams that a method draws from. Each rank takes two.
_FIRST_STREAM = 2**30


class Drawn(NamedTuple):
    x: Tensor
    y: Tensor
    indices: Tensor | None = None
    crop: Crop | None = None


@dataclass(frozen=True)
class Augmentation:
    pad: int = 0
    flip: bool = False
    cutout: int = 0
    fill: float = 0.0
    auto_augment: bool = False
    resized_crop: float = 0.0
    """The least share of an image's area that a random resized crop keeps. 0 is no such crop."""

    def __post_init__(self) -> None:
        if not 0 <= self.resized_crop <= 1:
            raise InputError(f"resized_crop is a share of an image, 0 to 1, not {self.resized_crop:g}.")

    def __str__(self) -> str:
        parts = {
            f"random resized crop of {self.resized_crop:.0%} or more": self.resized_crop,
            f"crop with pad {self.pad}": self.pad,
            "flip": self.flip,
            "AutoAugment": self.auto_augment,
            f"cutout {self.cutout}": self.cutout,
        }
        return ", ".join(text for text, used in parts.items() if used) or "none"


class TrainingFeed(ABC):
    """`begin` an epoch; then for each step, `ready` on the host and `draw` inside the step.

    A feed has no state to save: the seed, the epoch and the batch say where it is.
    """

    def __init__(
        self, order: Order, augmentation: Augmentation, dtype: torch.dtype, layout: torch.memory_format
    ) -> None:
        self.order, self._augmentation, self._dtype, self._layout = order, augmentation, dtype, layout
        self.failures: dict[int, str] = {}
        """Why each sample that had to be replaced would not decode."""

    @abstractmethod
    def begin(self, epoch: int, batch: int = 0) -> None:
        """Go to a place in an epoch, from any other."""

    @abstractmethod
    def ready(self, batch: int) -> None:
        """Call before each step, on its stream, with the same batch as before or the next."""

    @abstractmethod
    def draw(self, size: int, key: Tensor, advance: int | Tensor = 1) -> Drawn:
        """With `advance` 0, the next draw under the same key gives the same batch again."""

    @abstractmethod
    def mutated(self) -> list[Tensor]:
        """The tensors that `draw` changes. Call it before a capture: it also lets background work end."""

    @abstractmethod
    def close(self) -> None:
        """End all work in the background."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _augmented(self, images: Tensor, rows: Tensor, key: Tensor) -> tuple[Tensor, Crop]:
        how, stream = self._augmentation, _FIRST_STREAM + 2 * self.order.rank
        cutout = 0 if how.auto_augment else how.cutout
        x, crop = gather_crops(images, rows, key, stream, how.pad, how.flip, cutout, how.fill)
        if how.auto_augment:
            x = auto_augment(x, key, stream + 1, cutout=how.cutout)
        return x.to(self._dtype, memory_format=self._layout), crop
