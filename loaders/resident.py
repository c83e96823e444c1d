"""A training set that lives on the device, and is batched and augmented there."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastcore_at.kernels import auto_augment
from fastcore_at.kernels.gather import Crop, gather_crops
from fastcore_at.loaders.imageset import ImageSet

# Far above the streams that a method draws from.
_CROP_STREAM, _POLICY_STREAM = 2**30, 2**30 + 1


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

    def __str__(self) -> str:
        parts = {
            f"crop with pad {self.pad}": self.pad,
            "flip": self.flip,
            "AutoAugment": self.auto_augment,
            f"cutout {self.cutout}": self.cutout,
        }
        return ", ".join(text for text, used in parts.items() if used) or "none"


def batch_sizes(samples: int, batch_size: int) -> list[int]:
    """One epoch's batches. A last one under a quarter full is dropped: its statistics are mostly noise."""
    full, rest = divmod(samples, batch_size)
    keeps_rest = not full or (rest > 1 and 4 * rest >= batch_size)
    return [batch_size] * full + [rest] * keeps_rest


class ResidentFeed:
    """Each `draw` takes the next samples of the epoch's order, with no help from the host."""

    def __init__(
        self,
        data: ImageSet,
        augmentation: Augmentation,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        layout: torch.memory_format = torch.channels_last,
    ) -> None:
        self._images, self._labels = (
            torch.from_numpy(data.images).to(device),
            torch.from_numpy(data.labels).to(device),
        )
        self._augmentation, self._dtype, self._layout = augmentation, dtype, layout
        self._offsets = torch.arange(len(data), device=device)
        self.order = self._offsets.clone()
        self.cursor = torch.zeros((), dtype=torch.int64, device=device)

    def shuffle(self, seed: int, epoch: int) -> None:
        self.order.copy_(torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(len(self.order))))
        self.cursor.zero_()

    def draw(self, size: int, key: Tensor, advance: int | Tensor = 1) -> Drawn:
        """With `advance` 0, the next draw under the same key gives the same batch again."""
        # Warm-up steps at the end of an epoch run past it, so wrap round.
        index = self.order.index_select(0, (self._offsets[:size] + self.cursor) % len(self.order))
        self.cursor.add_(advance, alpha=size)
        how = self._augmentation
        cutout = 0 if how.auto_augment else how.cutout
        x, crop = gather_crops(self._images, index, key, _CROP_STREAM, how.pad, how.flip, cutout, how.fill)
        if how.auto_augment:
            x = auto_augment(x, key, _POLICY_STREAM, cutout=how.cutout)
        return Drawn(
            x.to(self._dtype, memory_format=self._layout), self._labels.index_select(0, index), index, crop
        )

    def mutated(self) -> list[Tensor]:
        return [self.cursor]
