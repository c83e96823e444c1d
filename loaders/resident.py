"""A training set that lives on the device, and is batched and augmented there."""

import torch
from torch import Tensor

from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.order import Order
from fastcore_at.loaders.training_feed import Augmentation, Drawn, TrainingFeed


class ResidentFeed(TrainingFeed):
    """Each `draw` takes the next samples of the epoch's order, with no help from the host."""

    def __init__(
        self,
        data: ImageSet,
        augmentation: Augmentation,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        layout: torch.memory_format = torch.channels_last,
        order: Order | None = None,
        extra: ImageSet | None = None,
    ) -> None:
        super().__init__(order or Order(len(data), len(data)), augmentation, dtype, layout)
        sets = [data] if extra is None else [data, extra]
        self._images = _joined([torch.from_numpy(each.images) for each in sets], device)
        self._labels = _joined([torch.from_numpy(each.labels) for each in sets], device)
        self._offsets = torch.arange(sum(self.order.sizes), device=device)
        self._indices = self._offsets.clone()
        self._cursor = torch.zeros((), dtype=torch.int64, device=device)

    def begin(self, epoch: int, batch: int = 0) -> None:
        epoch, batch = self.order.settled(epoch, batch)
        self._cursor.fill_(batch * self.order.sizes[0])
        self._indices.copy_(torch.from_numpy(self.order.indices(epoch)))

    def ready(self, batch: int) -> None:
        """`draw` moves the cursor itself."""

    def draw(self, size: int, key: Tensor, advance: int | Tensor = 1) -> Drawn:
        # Warm-up steps at the end of an epoch run past it, so wrap round.
        index = self._indices.index_select(0, (self._offsets[:size] + self._cursor) % len(self._indices))
        self._cursor.add_(advance, alpha=size)
        x, crop = self._augmented(self._images, index, key)
        return Drawn(x, self._labels.index_select(0, index), index, crop)

    def mutated(self) -> list[Tensor]:
        return [self._cursor]

    def close(self) -> None:
        """Nothing runs in the background."""


def _joined(parts: list[Tensor], device: torch.device) -> Tensor:
    """`torch.cat` on the device, without a second copy of the data on either side."""
    if len(parts) == 1:
        return parts[0].to(device)
    lengths = [len(part) for part in parts]
    whole = parts[0].new_empty((sum(lengths), *parts[0].shape[1:]), device=device)
    for place, part in zip(whole.split(lengths), parts, strict=True):
        place.copy_(part)
    return whole
