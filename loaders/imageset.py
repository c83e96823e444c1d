"""A labelled set of images in memory."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_labels
from fastcore_at.loaders.stacking import block_slices

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Labelled:
    """What a set knows without looking at its images."""

    labels: np.ndarray
    class_names: tuple[str, ...] | None
    kind: str | None
    """The known set that the data says it is, such as "cifar10"."""
    groups: np.ndarray | None
    """Samples with one number are near copies, such as frames of a video. A hold-out keeps them together."""
    skipped: tuple[str, ...]
    """The files that were left out, each with its cause."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        if self.class_names is not None:
            return len(self.class_names)
        return int(self.labels.max(initial=-1)) + 1

    def _adopt_labels(self, images: int) -> None:
        labels = as_labels(self.labels)
        if len(labels) != images:
            raise InputError(f"there are {images} images but {len(labels)} labels")
        if self.class_names is not None and (labels >= len(self.class_names)).any():
            raise InputError(f"label {labels.max()} is past the {len(self.class_names)} class names")
        if self.class_names is not None and _HALF_CHARACTER.search("".join(map(str, self.class_names))):
            raise InputError("a class name is not valid Unicode, so it could not be saved")
        if self.groups is not None and len(self.groups) != images:
            raise InputError(f"there are {images} images but {len(self.groups)} group numbers")
        object.__setattr__(self, "labels", labels)

    def _labels_at(self, indices: np.ndarray | Sequence[int] | slice) -> dict[str, Any]:
        return {
            "labels": self.labels[indices],
            "groups": None if self.groups is None else self.groups[indices],
        }


@dataclass(frozen=True, eq=False)
class ImageSet(Labelled):
    """N x H x W x C images, uint8 or float32 in [0, 1], and their int64 class numbers."""

    images: np.ndarray
    labels: np.ndarray
    class_names: tuple[str, ...] | None = None
    kind: str | None = None
    groups: np.ndarray | None = None
    skipped: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        images = np.require(self.images, requirements=["C", "W"])
        if images.ndim != 4 or images.dtype not in (np.uint8, np.float32):
            raise InputError(
                f"an ImageSet holds N x H x W x C uint8 or float32, not {images.shape} {images.dtype}"
            )
        self._adopt_labels(len(images))
        object.__setattr__(self, "images", images)

    @property
    def shape(self) -> tuple[int, int, int]:
        """One image as a model sees it: (C, H, W)."""
        _, height, width, channels = self.images.shape
        return channels, height, width

    @property
    def nbytes(self) -> int:
        return self.images.nbytes

    def take(self, indices: np.ndarray | Sequence[int] | slice) -> "ImageSet":
        return replace(self, images=self.images[indices], **self._labels_at(indices))

    def parts(self) -> list[slice]:
        """Slices that cover the set, each small enough to work on at once."""
        return list(block_slices(len(self), math.prod(self.shape)))

    def pixels(self, index: int) -> np.ndarray:
        return self.images[index]

    def load(self) -> "ImageSet":
        return self

    def fingerprint(self) -> str:
        """A hash of the pixels, shape and labels, which does not depend on where they were stored."""
        return fingerprint_of([self.images], self.labels)


def fingerprint_of(blocks: Iterable[np.ndarray], labels: np.ndarray) -> str:
    """The fingerprint of a set that arrives as one or more blocks of images."""
    digest = hashlib.sha256(labels.tobytes())
    for block in blocks:
        digest.update(np.ascontiguousarray(block).data)
    digest.update(f"{len(labels)} {block.shape[1:]} {block.dtype}".encode())
    return digest.hexdigest()[:32]
