"""The bytes of a .beton file, shared by the reader and the writer.

In order: header, field descriptors, one record a sample, padding, data pages, allocation table.
Numbers are little-endian, and a pointer is an offset from the start of the file.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fastcore_at.errors import InputError

VERSION = 2
JPEG_MODE, RAW_MODE = 0, 1

HEADER = np.dtype(
    [("version", "<u2"), ("fields", "<u2"), ("page_size", "<u4"), ("samples", "<u8"), ("table", "<u8")]
)
# All but the first two parts are the field's arguments, which only arrays use. `axes` is our own addition,
# in bytes that ffcv leaves zero and never reads: the format cannot otherwise say where the channels are.
DESCRIPTOR = np.dtype(
    [
        ("type", "u1"),
        ("name", "S16"),
        ("shape", "<u8", 32),
        ("text_length", "<u8"),
        ("text", "S756"),
        ("axes", "S4"),
    ]
)
# ffcv's pointers and lengths are unsigned, which numpy would turn into floats beside signed numbers.
ALLOCATION = np.dtype([("sample", "<i8"), ("pointer", "<i8"), ("length", "<i8")])

_CHANNELS_LAST = b"HWC"
_PLAIN_ARRAY_TYPE = re.compile(rb'\[\["(?:f0)?", ?"([<>|](?:b1|[iu][1248]|f[248]))"\]\]')


class FieldType(IntEnum):
    FLOAT = 0
    INT = 1
    RGB_IMAGE = 2
    BYTES = 3
    NDARRAY = 4
    JSON = 5
    TORCH_TENSOR = 6


_ARRAY_TYPES = (FieldType.NDARRAY, FieldType.TORCH_TENSOR)
_ARRAY_SLOT = np.dtype([("pointer", "<i8")])
_BYTES_SLOT = np.dtype([("pointer", "<i8"), ("length", "<i8")])
_SLOTS: dict[FieldType, np.dtype] = {
    FieldType.FLOAT: np.dtype("<f8"),
    FieldType.INT: np.dtype("<i8"),
    FieldType.RGB_IMAGE: np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("pointer", "<i8")]),
    FieldType.BYTES: _BYTES_SLOT,
    FieldType.NDARRAY: _ARRAY_SLOT,
    FieldType.JSON: _BYTES_SLOT,
    FieldType.TORCH_TENSOR: _ARRAY_SLOT,
}


@dataclass(frozen=True)
class Field:
    """One column of a file. `shape`, `dtype` and `channels_last` describe array fields only."""

    name: str
    type: FieldType
    shape: tuple[int, ...] = ()
    dtype: str = "|u1"
    channels_last: bool = False

    @property
    def is_number(self) -> bool:
        return self.type in (FieldType.FLOAT, FieldType.INT)

    @property
    def is_array(self) -> bool:
        return self.type in _ARRAY_TYPES

    @property
    def array_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def parse_field(descriptor: np.void) -> Field:
    name = descriptor["name"].decode("ascii", errors="replace")
    if descriptor["type"] not in _SLOTS:
        raise InputError(f"field {name!r} has the custom or unknown type {descriptor['type']}")
    field_type = FieldType(descriptor["type"])
    if field_type not in _ARRAY_TYPES:
        return Field(name, field_type)
    plain = _PLAIN_ARRAY_TYPE.fullmatch(descriptor["text"][: int(descriptor["text_length"])])
    if plain is None:
        raise InputError(f"field {name!r} is not an array of plain numbers")
    shape = tuple(np.trim_zeros(descriptor["shape"], "b").tolist())
    if 0 in shape:
        raise InputError(f"field {name!r} has the impossible shape {shape}")
    return Field(name, field_type, shape, plain[1].decode(), descriptor["axes"] == _CHANNELS_LAST)


def describe_field(field: Field) -> bytes:
    descriptor = np.zeros((), DESCRIPTOR)
    descriptor["type"], descriptor["name"] = field.type, field.name
    if field.is_array:
        text = json.dumps([["", field.dtype]])
        descriptor["shape"][: len(field.shape)] = field.shape
        descriptor["text_length"], descriptor["text"] = len(text), text
        descriptor["axes"] = _CHANNELS_LAST if field.channels_last else b""
    return descriptor.tobytes()


def record_type(fields: Sequence[Field]) -> np.dtype:
    """Aligned as a C struct, in which an image slot is packed and every other slot starts at 8 bytes."""
    slots = [_SLOTS[field.type] for field in fields]
    offsets, end = [], 0
    for field, slot in zip(fields, slots, strict=True):
        offsets.append(end if field.type is FieldType.RGB_IMAGE else round_up(end, 8))
        end = offsets[-1] + slot.itemsize
    if any(field.type is not FieldType.RGB_IMAGE for field in fields):
        end = round_up(end, 8)
    names = [field.name for field in fields]
    return np.dtype({"names": names, "formats": slots, "offsets": offsets, "itemsize": end})


def records_start(field_count: int) -> int:
    return HEADER.itemsize + field_count * DESCRIPTOR.itemsize


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
