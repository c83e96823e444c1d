"""Where the images of a lazy set are kept."""

import hashlib
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

_PROBES = 256


class Store(ABC):
    """Numbered rows of uint8 images. Any thread may read them."""

    channels: int = 3
    sizes: np.ndarray | None
    """Each row's height and width, unless only reading it would tell."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, row: int) -> np.ndarray:
        """H x W x C, at the stored size."""

    @cached_property
    def shape(self) -> tuple[int, int, int] | None:
        """The H, W and C of every row, if they are known to have one."""
        if self.sizes is None or not len(self) or np.ptp(self.sizes, axis=0).any():
            return None
        return int(self.sizes[0, 0]), int(self.sizes[0, 1]), self.channels

    def read_many(self, rows: np.ndarray) -> np.ndarray:
        """Rows that have one size, stacked."""
        return np.stack([self.read(row) for row in rows.tolist()])

    def jpeg(self, row: int) -> bytes | memoryview | None:
        """The row's bytes, if it is a JPEG file that any decoder reads as `read` does."""
        return None

    def digest(self) -> str:
        """A hash of all the sizes and of a spread of rows, which takes the same time for any set."""
        digest = hashlib.sha256(b"" if self.sizes is None else self.sizes.astype(np.int64).tobytes())
        for row in spread(len(self), _PROBES):
            digest.update(self.jpeg(row) or self.read(row).tobytes())
        return digest.hexdigest()[:32]


class ArrayStore(Store):
    """An N x H x W x C array, which may be mapped from a file."""

    def __init__(self, images: np.ndarray) -> None:
        self._images = images
        self.channels = images.shape[3]
        self.sizes = np.broadcast_to(images.shape[1:3], (len(images), 2))

    def __len__(self) -> int:
        return len(self._images)

    def read(self, row: int) -> np.ndarray:
        return np.array(self._images[row], order="C")

    def read_many(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._images[rows])


def spread(count: int, most: int) -> list[int]:
    """Up to `most` numbers below `count`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
