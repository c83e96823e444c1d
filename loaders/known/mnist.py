"""MNIST's IDX files, plain or gzipped."""

import gzip
import math
import re
import struct
from functools import partial
from pathlib import Path

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import check_count
from fastcore_at.loaders.guards import check_fits_in_memory, damaged_unless, naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.readers import Reader, named_splits
from fastcore_at.loaders.stacking import stack_array

_PREFIXES = {"train": "train", "test": "t10k"}
# These sets copy MNIST's file names, so only their folder tells them apart.
_LOOK_ALIKES = re.compile(r"fashion|kuzushiji|\b[efkq]-?mnist", re.IGNORECASE)
_UINT8 = 8


def find_mnist(folder: Path) -> Reader | None:
    for place in (folder / "MNIST" / "raw", folder / "raw", folder):
        present = {split: prefix for split, prefix in _PREFIXES.items() if _file(place, prefix, "images")}
        if present:
            return named_splits({split: partial(_read, place, prefix) for split, prefix in present.items()})
    return None


def _file(folder: Path, prefix: str, part: str) -> Path | None:
    paths = (path for ending in ("", ".gz") for path in folder.glob(f"{prefix}-{part}[-.]idx?-ubyte{ending}"))
    return next(filter(Path.is_file, paths), None)


def _read(folder: Path, prefix: str, image_size: int | None) -> ImageSet:
    images, labels = _read_idx(folder, prefix, "images", 3), _read_idx(folder, prefix, "labels", 1)
    images = stack_array(images[..., None], image_size)
    if _LOOK_ALIKES.search(" ".join(folder.absolute().parts[-3:])):
        return ImageSet(images, labels)
    return ImageSet(images, labels, tuple("0123456789"), "mnist")


def _read_idx(folder: Path, prefix: str, part: str, axes: int) -> np.ndarray:
    if (path := _file(folder, prefix, part)) is None:
        raise InputError(f"{prefix}-{part}-idx{axes}-ubyte is missing")
    opener = gzip.open if path.suffix == ".gz" else open
    with naming(path), damaged_unless(f"an IDX file of {part}"), opener(path, "rb") as stream:
        if stream.read(4) != bytes([0, 0, _UINT8, axes]):
            raise ValueError("it starts with another number")
        shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
        check_count(shape[0])
        check_fits_in_memory(math.prod(shape))
        # One byte more than is due reaches gzip's checksum, and shows a file that is too long.
        return np.frombuffer(stream.read(math.prod(shape) + 1), np.uint8).reshape(shape)
