"""The images of a .beton file, as a store."""

import numpy as np

from fastcore_at.loaders.arrays import channels_last
from fastcore_at.loaders.beton import layout
from fastcore_at.loaders.beton.layout import Field, FieldType
from fastcore_at.loaders.beton.reader import BetonFile
from fastcore_at.loaders.stores import Store


class BetonStore(Store):
    """Arrays keep their own type, so only a uint8 field may back a lazy set."""

    sizes: np.ndarray

    def __init__(self, file: BetonFile, image: Field, label: Field) -> None:
        self.file, self.image, self.label = file, image, label
        if image.is_array:
            *size, self.channels = self.read_many(np.arange(0)).shape[1:]
            self.sizes, self.is_jpeg = np.broadcast_to(size, (len(file), 2)), np.zeros(len(file), bool)
        else:
            slots = file.slots(image.name)
            self.sizes = np.stack([slots["height"], slots["width"]], axis=1).astype(np.int64)
            self.is_jpeg = slots["mode"] == layout.JPEG_MODE

    def __len__(self) -> int:
        return len(self.file)

    def read(self, row: int) -> np.ndarray:
        return self._channels_last(self.file.read(self.image.name, row)[None])[0]

    def read_many(self, rows: np.ndarray) -> np.ndarray:
        return self._channels_last(self.file.read_many(self.image.name, rows))

    def jpeg(self, row: int) -> memoryview | None:
        return self.file.payload(self.image.name, row).data if self.is_jpeg[row] else None

    def _channels_last(self, block: np.ndarray) -> np.ndarray:
        if block.ndim == 4 and (self.image.type is FieldType.RGB_IMAGE or self.image.channels_last):
            return block
        return channels_last(block, from_torch=self.image.type is FieldType.TORCH_TENSOR)
