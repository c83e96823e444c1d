"""A .beton file as a labelled set of images."""

import hashlib
import math
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_labels
from fastcore_at.loaders.beton.layout import Field, FieldType
from fastcore_at.loaders.beton.reader import BetonFile
from fastcore_at.loaders.beton.sidecar import Sidecar, read_sidecar, sidecar_path
from fastcore_at.loaders.beton.store import BetonStore
from fastcore_at.loaders.imageset import ImageSet, fingerprint_of
from fastcore_at.loaders.kinds import kind_from_name
from fastcore_at.loaders.lazyset import Data, LazySet
from fastcore_at.loaders.stacking import block_slices, check_not_empty, stack_blocks

_IMAGE_NAMES = ("image", "images", "img", "x")
_LABEL_NAMES = ("label", "labels", "target", "targets", "y")
_INDEX_NAMES = ("index", "idx", "id")


def open_beton(path: Path, image_size: int | None) -> Data:
    store, labels = _open_store(path)
    sidecar = read_sidecar(path)
    if sidecar and not _describes(sidecar, store, labels):
        warnings.warn(f"{sidecar_path(path)} describes other data, so it is ignored", stacklevel=1)
        sidecar = None
    _, _, names, kind, groups = sidecar or Sidecar(0, "", None, None, None)
    kind = kind or kind_from_name([path], store.shape, len(names) if names else int(labels.max()) + 1)
    if np.dtype(store.image.dtype) == np.uint8:
        return LazySet.of(store, labels, image_size, class_names=names, kind=kind, groups=groups)
    images = stack_blocks(partial(_blocks, store), len(store), image_size)
    return ImageSet(images, labels, names, kind, groups)


def file_fingerprint(path: Path) -> str:
    """What ties a sidecar to its file. It reads only a spread of the images."""
    return _fingerprint(*_open_store(path))


def _open_store(path: Path) -> tuple[BetonStore, np.ndarray]:
    file = BetonFile(path)
    image, label = _image_field(file), _label_field(file)
    check_not_empty(len(file))
    return BetonStore(file, image, label), as_labels(file.read_many(label.name))


def _fingerprint(store: BetonStore, labels: np.ndarray) -> str:
    return hashlib.sha256(store.digest().encode() + labels.tobytes()).hexdigest()[:32]


def _describes(sidecar: Sidecar, store: BetonStore, labels: np.ndarray) -> bool:
    if sidecar.format_version == 1:
        # It hashed every pixel, and was only written for images of one size.
        return store.shape is not None and sidecar.fingerprint == fingerprint_of(_blocks(store), labels)
    return sidecar.fingerprint == _fingerprint(store, labels)


def _blocks(store: BetonStore) -> Iterator[np.ndarray]:
    assert store.shape is not None
    rows = np.arange(len(store))
    return (store.read_many(rows[part]) for part in block_slices(len(store), math.prod(store.shape)))


def _image_field(file: BetonFile) -> Field:
    pictures = [field for field in file.fields.values() if field.type is FieldType.RGB_IMAGE]
    arrays = [field for field in file.fields.values() if len(field.shape) in (2, 3)]
    field = _choose(file, _IMAGE_NAMES, pictures or arrays)
    if field not in pictures + arrays:
        raise InputError(f"field {field.name!r} holds neither RGB images nor arrays of 2 or 3 dimensions")
    return field


def _label_field(file: BetonFile) -> Field:
    integers = [field for field in file.fields.values() if field.type is FieldType.INT]
    field = _choose(
        file, _LABEL_NAMES, [field for field in integers if field.name.lower() not in _INDEX_NAMES]
    )
    if not (field.is_number or (field.is_array and field.shape in ((), (1,)))):
        raise InputError(f"field {field.name!r} does not hold one class number for each image")
    return field


def _choose(file: BetonFile, usual_names: tuple[str, ...], of_usual_type: list[Field]) -> Field:
    """The field with a usual name, else the only one of the usual type."""
    named = [field for name in usual_names for field in file.fields.values() if field.name.lower() == name]
    if named:
        return named[0]
    if len(of_usual_type) == 1:
        return of_usual_type[0]
    raise InputError(
        f"cannot tell which field holds the {usual_names[0]}s: {list(file.fields)}. "
        f"Write it with a field named {usual_names[0]!r}."
    )
