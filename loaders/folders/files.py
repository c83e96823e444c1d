"""Image files as a store, and as a set."""

import hashlib
import logging
from collections.abc import Callable, Sequence

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.decoding import MAX_FILE_BYTES, decode
from fastcore_at.loaders.folders.scan import scan
from fastcore_at.loaders.guards import naming, read_file
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.stacking import check_not_empty
from fastcore_at.loaders.stores import Store

logger = logging.getLogger("fastcore_at")

_MOST_NAMED = 20


class FileStore(Store):
    """Files that have been seen to decode, with what `scan` found."""

    sizes: np.ndarray

    def __init__(self, paths: list[str], found: np.ndarray, kept: list[np.ndarray | None]) -> None:
        self.paths, self._kept = paths, kept
        self.sizes = np.stack([found["height"], found["width"]], axis=1).astype(np.int64)
        self.is_plain_jpeg, self._checksums = found["is_plain_jpeg"], found["checksum"]

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, row: int) -> np.ndarray:
        if (kept := self._kept[row]) is not None:
            return kept.copy()
        with naming(self.paths[row]):
            pixels = decode(read_file(self.paths[row], MAX_FILE_BYTES))
            if pixels.shape[:2] != tuple(self.sizes[row]):
                raise InputError("it has changed since its folder was opened")
            return pixels

    def jpeg(self, row: int) -> bytes | None:
        with naming(self.paths[row]):
            return read_file(self.paths[row], MAX_FILE_BYTES) if self.is_plain_jpeg[row] else None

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
    found, causes, pixels = scan(paths)
    skipped = tuple(f"{paths[index]}: {cause}" for index, cause in causes.items())
    named = "\n  ".join(skipped[:_MOST_NAMED]) + ("\n  ..." if len(skipped) > _MOST_NAMED else "")
    if 2 * len(skipped) > len(paths):
        raise InputError(f"{len(skipped)} of its {len(paths)} images cannot be read:\n  {named}")
    if skipped:
        logger.warning(f"Skipped {len(skipped)} of {len(paths)} images:\n  {named}")
    if found["peak"].max() <= 1:
        raise InputError(
            "every image is black. If they are 16-bit files of 8-bit values, save them as 8-bit."
        )
    good = np.delete(np.arange(len(paths)), list(causes)).tolist()
    store = FileStore([paths[index] for index in good], found[good], [pixels.get(index) for index in good])
    return LazySet.of(
        store,
        np.asarray(labels)[good],
        image_size,
        class_names=class_names,
        kind=kind_of(store),
        groups=None if groups is None else groups[good],
        skipped=skipped,
    )
