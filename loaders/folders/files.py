"""Image files as a store, and as a set."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.decoding import decode
from fastcore_at.loaders.folders.scan import scan
from fastcore_at.loaders.guards import naming
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.stacking import check_not_empty
from fastcore_at.loaders.stores import Store

_MOST_NAMED = 20


class FileStore(Store):
    """Files that have been seen to decode, with what `scan` found."""

    sizes: np.ndarray

    def __init__(self, paths: list[str], found: np.ndarray) -> None:
        self.paths = paths
        self.sizes = np.stack([found["height"], found["width"]], axis=1).astype(np.int64)
        self.is_plain_jpeg, self._checksums = found["is_plain_jpeg"], found["checksum"]

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, row: int) -> np.ndarray:
        with naming(self.paths[row]):
            pixels = decode(Path(self.paths[row]).read_bytes())
            if pixels.shape[:2] != tuple(self.sizes[row]):
                raise InputError("it has changed since its folder was opened")
            return pixels

    def jpeg(self, row: int) -> bytes | None:
        with naming(self.paths[row]):
            return Path(self.paths[row]).read_bytes() if self.is_plain_jpeg[row] else None

    def digest(self) -> str:
        return hashlib.sha256(self._checksums.tobytes()).hexdigest()[:32]


def open_files(
    paths: Sequence[str],
    labels: Sequence[int],
    class_names: tuple[str, ...],
    image_size: int | None,
    kind_of: Callable[[FileStore], str | None],
    groups: np.ndarray | None = None,
) -> LazySet:
    """The set of those files that decode. The others are named and counted."""
    check_not_empty(len(paths))
    found, causes = scan(paths)
    skipped = tuple(f"{paths[index]}: {cause}" for index, cause in causes.items())
    named = "\n  ".join(skipped[:_MOST_NAMED]) + ("\n  ..." if len(skipped) > _MOST_NAMED else "")
    if 2 * len(skipped) > len(paths):
        raise InputError(f"{len(skipped)} of its {len(paths)} images cannot be read:\n  {named}")
    if skipped:
        warnings.warn(f"Skipped {len(skipped)} of {len(paths)} images:\n  {named}", stacklevel=1)
    if found["peak"].max() <= 1:
        raise InputError(
            "every image is black. If they are 16-bit files of 8-bit values, save them as 8-bit."
        )
    good = np.delete(np.arange(len(paths)), list(causes))
    store = FileStore([paths[index] for index in good.tolist()], found[good])
    return LazySet.of(
        store,
        np.asarray(labels)[good],
        image_size,
        class_names=class_names,
        kind=kind_of(store),
        groups=None if groups is None else groups[good],
        skipped=skipped,
    )
