"""Sets saved with numpy.savez, as x_train, y_train, x_test and y_test."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import channels_last
from fastcore_at.loaders.guards import check_fits_in_memory
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.kinds import kind_from_name
from fastcore_at.loaders.stacking import stack_array


def npz_has_split(path: Path, split: str) -> bool:
    """Half a split counts, so that reading it reports the missing half instead of passing over it."""
    with _open(path) as archive:
        return not {f"x_{split}.npy", f"y_{split}.npy"}.isdisjoint(archive.namelist())


def read_npz(path: Path, split: str, image_size: int | None) -> ImageSet:
    with _open(path) as archive:
        images = channels_last(_read_array(archive, f"x_{split}"))
        labels = _read_array(archive, f"y_{split}")
        class_names = _read_class_names(archive)
    data = ImageSet(stack_array(images, image_size), labels, class_names)
    return replace(data, kind=kind_from_name(path, images.shape[1:], data.num_classes))


def _open(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError("it is cut short, or is not an .npz file") from error


def _read_array(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    member = f"{key}.npy"
    if member not in archive.namelist():
        keys = ", ".join(name.removesuffix(".npy") for name in archive.namelist())
        raise InputError(f"it has no array named {key}. It holds: {keys or 'nothing'}")
    check_fits_in_memory(archive.getinfo(member).file_size)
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
