"""A .beton file as a labelled set of images."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_labels, channels_last
from fastcore_at.loaders.beton.layout import Field, FieldType
from fastcore_at.loaders.beton.reader import BetonFile
from fastcore_at.loaders.beton.sidecar import read_sidecar, sidecar_path
from fastcore_at.loaders.imageset import ImageSet, fingerprint_of
from fastcore_at.loaders.kinds import kind_from_name
from fastcore_at.loaders.stacking import block_slices, stack_blocks

_IMAGE_NAMES = ("image", "images", "img", "x")
_LABEL_NAMES = ("label", "labels", "target", "targets", "y")
_INDEX_NAMES = ("index", "idx", "id")


def read_beton(path: Path, image_size: int | None) -> ImageSet:
    file = BetonFile(path)
    image, label = _image_field(file), _label_field(file)
    labels = as_labels(file.read_many(label.name))
    data = ImageSet(stack_blocks(lambda: _image_blocks(file, image), len(file), image_size), labels)

    if sidecar := read_sidecar(path):
        # The sidecar describes the images as they are stored, before any resizing.
        stored = [data.images] if image_size is None else _image_blocks(file, image)
        if sidecar.fingerprint == fingerprint_of(stored, labels):
            data = replace(data, class_names=sidecar.class_names, kind=sidecar.kind)
        else:
            warnings.warn(f"{sidecar_path(path)} describes other data, so it is ignored", stacklevel=1)

    stored_shape = next(_image_blocks(file, image)).shape[1:] if file.shape(image.name) else None
    return replace(data, kind=data.kind or kind_from_name(path, stored_shape, data.num_classes))


def _image_blocks(file: BetonFile, field: Field) -> Iterator[np.ndarray]:
    shape = file.shape(field.name)
    if shape is None:
        yield from (file.read(field.name, index)[None] for index in range(len(file)))
        return
    for part in block_slices(len(file), math.prod(shape)):
        block = file.read_many(field.name, part)
        if block.ndim == 4 and (field.type is FieldType.RGB_IMAGE or field.channels_last):
            yield block
        else:
            yield channels_last(block, from_torch=field.type is FieldType.TORCH_TENSOR)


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
