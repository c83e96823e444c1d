"""Sets saved with numpy.savez: a train and a test split, or one pair of arrays, as generated data ships."""

import math
import os
import struct
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import channels_last
from fastcore_at.loaders.guards import check_fits_in_memory, damaged_unless, is_small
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
        mapped = _map_if_large(path, archive, image_key)
        images = channels_last(_read_array(archive, image_key) if mapped is None else mapped)
        labels = _read_array(archive, label_key)
        class_names = _read_class_names(archive)
    data: Data
    if mapped is None:
        data = ImageSet(stack_array(images, image_size), labels, class_names)
    else:
        data = LazySet.of(ArrayStore(images), labels, image_size, class_names=class_names)
    return replace(data, kind=kind_from_name(path, images.shape[1:], data.num_classes))


def _map_if_large(path: Path, archive: zipfile.ZipFile, key: str) -> np.ndarray | None:
    """An uncompressed uint8 array lies in the file as it would in memory."""
    member = _member(archive, key)
    if is_small(member.file_size) or member.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as stream, damaged_unless("an .npz file"):
        stream.seek(member.header_offset)
        start = stream.seek(sum(_MEMBER_HEADER.unpack(stream.read(_MEMBER_HEADER.size))), os.SEEK_CUR)
        npy = np.lib.format
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        shape, is_fortran, dtype = read_header(stream)
        if dtype != np.uint8:
            return None
        if stream.tell() + math.prod(shape) > start + member.file_size:
            raise InputError(f"{key} is cut short")
        return np.memmap(path, np.uint8, "r", stream.tell(), shape, "F" if is_fortran else "C")


def _open(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError("it is cut short, or is not an .npz file") from error


def _member(archive: zipfile.ZipFile, key: str) -> zipfile.ZipInfo:
    if f"{key}.npy" not in archive.namelist():
        keys = ", ".join(name.removesuffix(".npy") for name in archive.namelist())
        raise InputError(f"it has no array named {key}. It holds: {keys or 'nothing'}")
    return archive.getinfo(f"{key}.npy")


def _read_array(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    member = _member(archive, key)
    check_fits_in_memory(member.file_size)
    try:
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except (
        Exception
    ) as error:  # Damage surfaces as whatever zipfile, zlib or numpy's parser happens to raise.
        raise InputError(f"cannot read {key}: {error}") from error


def _read_class_names(archive: zipfile.ZipFile) -> tuple[str, ...] | None:
    if "class_names.npy" not in archive.namelist():
        return None
    names = _read_array(archive, "class_names")
    if names.ndim != 1:
        raise InputError(f"class_names has shape {names.shape}, not one name for each class")
    return tuple(
        name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names.tolist()
    )
