"""A labelled set of images in memory."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_labels


@dataclass(frozen=True, eq=False)
class ImageSet:
    """N x H x W x C images, uint8 or float32 in [0, 1], and their int64 class numbers.

    `kind` is the known set that the data says it is, such as "cifar10".
    """

    images: np.ndarray
    labels: np.ndarray
    class_names: tuple[str, ...] | None = None
    kind: str | None = None

    def __post_init__(self) -> None:
        images, labels = np.require(self.images, requirements=["C", "W"]), as_labels(self.labels)
        if images.ndim != 4 or images.dtype not in (np.uint8, np.float32):
            raise InputError(
                f"an ImageSet holds N x H x W x C uint8 or float32, not {images.shape} {images.dtype}"
            )
        if len(labels) != len(images):
            raise InputError(f"there are {len(images)} images but {len(labels)} labels")
        if self.class_names is not None and (labels >= len(self.class_names)).any():
            raise InputError(f"label {labels.max()} is past the {len(self.class_names)} class names")
        object.__setattr__(self, "images", images)
        object.__setattr__(self, "labels", labels)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        if self.class_names is not None:
            return len(self.class_names)
        return int(self.labels.max(initial=-1)) + 1

    @property
    def shape(self) -> tuple[int, int, int]:
        """One image as a model sees it: (C, H, W)."""
        _, height, width, channels = self.images.shape
        return channels, height, width

    def take(self, indices: np.ndarray | Sequence[int] | slice) -> "ImageSet":
        return replace(self, images=self.images[indices], labels=self.labels[indices])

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
