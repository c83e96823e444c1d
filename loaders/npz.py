"""Sets saved with numpy.savez: a train and a test split, or one pair of arrays, as generated data ships."""

import io
import math
import os
import struct
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import MAX_CLASSES, channels_last, check_count
from fastcore_at.loaders.guards import (
    check_bytes,
    check_fits_in_memory,
    damaged_unless,
    fits_in_memory,
    is_small,
)
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.kinds import kind_from_name
from fastcore_at.loaders.lazyset import Data, LazySet
from fastcore_at.loaders.readers import Reader, one_split
from fastcore_at.loaders.stacking import stack_array
from fastcore_at.loaders.stores import ArrayStore

# The first is that of the published DDPM and EDM samples. The last is savez's own, as ADM's samples have it.
_PAIRS = (("image", "label"), ("images", "labels"), ("x", "y"), ("arr_0", "arr_1"))
# A zip member's own header, down to the lengths of the two texts that lie between it and the data.
_MEMBER_HEADER = struct.Struct("<26xHH")
_LONGEST_HEADER = 1 << 14


class _Array(NamedTuple):
    member: zipfile.ZipInfo
    offset: int
    """Of the values, within the member."""
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def npz_reader(path: Path) -> Reader:
    with _open(path) as archive:
        keys = {name.removesuffix(".npy") for name in archive.namelist()}

    def has_split(split: str) -> bool:
        """Half a split counts, so that reading it reports the missing half instead of passing over it."""
        return not keys.isdisjoint((f"x_{split}", f"y_{split}"))

    pair = next((pair for pair in _PAIRS if pair[0] in keys), None)
    if pair and not (has_split("train") or has_split("test")):
        return one_split(partial(_read, path, *pair))
    return Reader(lambda split, image_size: _read(path, f"x_{split}", f"y_{split}", image_size), has_split)


def _read(path: Path, image_key: str, label_key: str, image_size: int | None) -> Data:
    with _open(path) as archive:
        pixels, numbers = _find(archive, image_key), _find(archive, label_key)
        check_count(math.prod(numbers.shape[:1]))
        # An uncompressed uint8 array lies in the file as it would in memory.
        is_plain = pixels.member.compress_type == zipfile.ZIP_STORED and pixels.dtype == np.uint8
        is_mapped = is_plain and not (is_small(pixels.nbytes) and fits_in_memory(pixels.nbytes))
        images = channels_last(_map(path, pixels) if is_mapped else _load(archive, pixels))
        labels, class_names = _load(archive, numbers), _read_class_names(archive)
    data: Data
    if is_mapped:
        check_count(len(images))
        data = LazySet.of(ArrayStore(images), labels, image_size, class_names=class_names)
    else:
        data = ImageSet(stack_array(images, image_size), labels, class_names)
    return replace(data, kind=kind_from_name([path], images.shape[1:], data.num_classes))


def _open(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError("it is cut short, or is not an .npz file") from error


def _find(archive: zipfile.ZipFile, key: str) -> _Array:
    """Reads only the header, and sees that it agrees with the archive's own list."""
    if f"{key}.npy" not in archive.namelist():
        keys = ", ".join(name.removesuffix(".npy") for name in archive.namelist())
        raise InputError(f"it has no array named {key}. It holds: {keys or 'nothing'}")
    member, npy = archive.getinfo(f"{key}.npy"), np.lib.format
    # zipfile unpacks the other kinds without a bound.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{key} is not compressed as numpy does it. Save it with numpy.savez.")
    with damaged_unless("an .npz file"), archive.open(member) as stream:
        start = io.BytesIO(stream.read(_LONGEST_HEADER))
        is_first = npy.read_magic(start) == (1, 0)
        header = npy.read_array_header_1_0(start) if is_first else npy.read_array_header_2_0(start)
    array = _Array(member, start.tell(), *header)
    if array.dtype.hasobject:
        raise InputError(f"{key} holds pickled objects, and data may not run code. Save plain arrays.")
    # Reading a member to its very end is also what checks its checksum.
    if array.offset + array.nbytes != member.file_size:
        raise InputError(f"it is damaged: {key} does not hold the {array.shape} values that it claims")
    return array


def _load(archive: zipfile.ZipFile, array: _Array) -> np.ndarray:
    check_fits_in_memory(array.nbytes)
    with damaged_unless("an .npz file"), archive.open(array.member) as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)


def _map(path: Path, array: _Array) -> np.ndarray:
    with path.open("rb") as stream, damaged_unless("an .npz file"):
        stream.seek(array.member.header_offset)
        start = stream.seek(sum(_MEMBER_HEADER.unpack(stream.read(_MEMBER_HEADER.size))), os.SEEK_CUR)
        return np.memmap(
            path, np.uint8, "r", start + array.offset, array.shape, "F" if array.is_fortran else "C"
        )


def _read_class_names(archive: zipfile.ZipFile) -> tuple[str, ...] | None:
    if "class_names.npy" not in archive.namelist():
        return None
    names = _find(archive, "class_names")
    if len(names.shape) != 1 or names.shape[0] > MAX_CLASSES:
        raise InputError(f"class_names has shape {names.shape}, not one name for each class")
    check_bytes(names.nbytes)
    with damaged_unless("a list of class names"):
        listed = _load(archive, names).tolist()
        return tuple(
            name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in listed
        )
