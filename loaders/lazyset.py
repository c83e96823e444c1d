"""A labelled set whose images stay where they are stored until they are asked for."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from fastcore_at.loaders.guards import check_fits_in_memory, fits_in_memory, is_small
from fastcore_at.loaders.imageset import ImageSet, Labelled, fingerprint_of
from fastcore_at.loaders.kinds import KNOWN_SETS
from fastcore_at.loaders.parallel import in_order
from fastcore_at.loaders.stacking import block_slices, check_not_empty, check_same_shape, fit
from fastcore_at.loaders.stores import Store

_LARGEST_CHOSEN_SIZE = 224


@dataclass(frozen=True, eq=False)
class LazySet(Labelled):
    """Sample i is row `rows[i]` of the store. With `image_size`, a model sees its central square."""

    store: Store
    rows: np.ndarray
    labels: np.ndarray
    class_names: tuple[str, ...] | None = None
    kind: str | None = None
    groups: np.ndarray | None = None
    skipped: tuple[str, ...] = ()
    image_size: int | None = None
    _loaded: list[ImageSet] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        self._adopt_labels(len(self.rows))

    @classmethod
    def of(cls, store: Store, labels: Any, image_size: int | None, **details: Any) -> "LazySet":
        """A whole store. Where its images need one size and none is given, one is chosen."""
        check_not_empty(len(store))
        data = cls(store, np.arange(len(store)), labels, image_size=image_size, **details)
        if image_size is None and store.sizes is not None and store.shape is None:
            usual = KNOWN_SETS[data.kind].image_size if data.kind else None
            median = int(np.median(store.sizes.min(axis=1)))
            return data.resized(usual or min(median, _LARGEST_CHOSEN_SIZE))
        return data

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """One image as a model sees it: (C, H, W)."""
        if self.image_size:
            return self.store.channels, self.image_size, self.image_size
        height, width, channels = self.store.shape or self.store.read(0).shape
        return channels, height, width

    @property
    def nbytes(self) -> int:
        return len(self) * math.prod(self.shape)

    @property
    def crop_share(self) -> float:
        """The central square's side, as a share of the short side. Images of one size are cropped already."""
        return KNOWN_SETS[self.kind].crop_share if self.kind and self.store.shape is None else 1.0

    def resized(self, image_size: int) -> "LazySet":
        return self if image_size == self.image_size else replace(self, image_size=image_size)

    def take(self, indices: np.ndarray | Sequence[int] | slice) -> "LazySet":
        part = replace(self, rows=self.rows[indices], **self._labels_at(indices))
        part._loaded.extend(whole.take(indices) for whole in self._loaded)
        return part

    def pixels(self, index: int) -> np.ndarray:
        """H x W x C, at the stored size."""
        return self.store.read(int(self.rows[index]))

    def fitted(self, index: int) -> np.ndarray:
        """H x W x C as a model sees it."""
        pixels = self.pixels(index)
        if self.image_size:
            return fit(pixels[None], self.image_size, self.crop_share)[0]
        check_same_shape(pixels.shape, (*self.shape[1:], self.shape[0]), index)
        return pixels

    def block(self, part: slice) -> np.ndarray:
        """Some samples, fitted and stacked."""
        if self.store.shape is None:
            return np.stack([self.fitted(index) for index in range(len(self))[part]])
        images = self.store.read_many(self.rows[part])
        return fit(images, self.image_size) if self.image_size else images

    def parts(self) -> list[slice]:
        """Slices that cover the set, each small enough to decode at once."""
        sizes = self.store.sizes
        stored = 0 if sizes is None else int(sizes[self.rows].prod(axis=1).sum()) // max(1, len(self))
        return list(block_slices(len(self), max(math.prod(self.shape), stored * self.store.channels)))

    def load(self) -> ImageSet:
        """Decode it all. The result is kept, and shared with later `take`s."""
        if not self._loaded:
            check_fits_in_memory(self.nbytes)
            images, parts = np.empty((len(self), *self.shape[1:], self.shape[0]), np.uint8), self.parts()
            for part, block in zip(parts, in_order(self.block, parts), strict=True):
                images[part] = block
            self._loaded.append(
                ImageSet(images, self.labels, self.class_names, self.kind, self.groups, self.skipped)
            )
        return self._loaded[0]

    def fingerprint(self) -> str:
        """That of the loaded set if it is small, and otherwise a cheap one. Neither depends on a path."""
        if is_small(self.nbytes):
            if not fits_in_memory(self.nbytes):
                return fingerprint_of(in_order(self.block, self.parts()), self.labels)
            return self.load().fingerprint()
        digest = hashlib.sha256(f"{self.store.digest()} {self.shape}".encode())
        digest.update(self.rows.tobytes() + self.labels.tobytes())
        return digest.hexdigest()[:32]


Data: TypeAlias = ImageSet | LazySet
