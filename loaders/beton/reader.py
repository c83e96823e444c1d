"""Random access to the samples of a .beton file."""

import io
import json
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL.JpegImagePlugin import JpegImageFile

from fastcore_at.errors import InputError
from fastcore_at.loaders.beton import layout
from fastcore_at.loaders.beton.layout import Field, FieldType
from fastcore_at.loaders.decoding import MAX_PIXELS
from fastcore_at.loaders.guards import naming

MAX_FIELDS = 1024
_GZIP_MAGIC = b"\x1f\x8b"


class BetonFile:
    """A memory-mapped .beton file. `file[i]` is sample i, as a dict by field name.

    Opening checks every record against the allocation table, so no later read can leave its payload.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        with naming(self.path):
            self._stat, self.content = self.path.stat(), _map(self.path)
            field_count, sample_count, table_start = _read_header(self.content)
            start = layout.records_start(field_count)
            self.fields = _read_fields(self.content[layout.HEADER.itemsize : start])
            record = layout.record_type(list(self.fields.values()))
            end = start + sample_count * record.itemsize
            if end > table_start:
                raise InputError(f"its header claims {sample_count:,} samples, more than the file can hold")
            self._records = self.content[start:end].view(record)
            table = _read_table(self.content, end, table_start)
            if sample_count and table["sample"].max(initial=0) >= sample_count:
                raise InputError(f"it is damaged: it holds more than the {sample_count:,} samples it claims")
            self._lengths = {
                name: _payload_lengths(field, self._records[name], table)
                for name, field in self.fields.items()
                if not field.is_number
            }

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: self.read(name, index) for name in self.fields}

    def read(self, name: str, index: int) -> Any:
        """One value: a number, an array (an image is H x W x 3), bytes, or parsed JSON."""
        field, slot = self.fields[name], self._records[name][index]
        if field.is_number:
            return slot.item()
        payload = self.payload(name, index)
        if field.is_array:
            return payload.copy().view(field.dtype).reshape(field.shape)
        if field.type is FieldType.BYTES:
            return payload.tobytes()
        with naming(f"{self.path}: field {name!r} of sample {index}"):
            if field.type is FieldType.JSON:
                return _decode_json(payload)
            height, width = int(slot["height"]), int(slot["width"])
            if slot["mode"] == layout.JPEG_MODE:
                return _decode_jpeg(payload, height, width)
            return payload.copy().reshape(height, width, 3)

    def payload(self, name: str, index: int) -> np.ndarray:
        """A read-only view of the stored bytes of a value that is not a number."""
        return self.content[self._records[name]["pointer"][index] :][: self._lengths[name][index]]

    def is_still_there(self) -> bool:
        """Whether the path still leads to the file that was opened."""
        return self.path.exists() and os.path.samestat(self._stat, self.path.stat())

    def slots(self, name: str) -> np.ndarray:
        """A field's part of every record. For images: mode, width, height and pointer."""
        return self._records[name]

    def read_many(self, name: str, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Numbers, arrays or images of one size, stacked. Only JPEG images are read one by one."""
        field, slots = self.fields[name], self._records[name][indices]
        if field.is_number:
            return slots.copy()
        shape = field.shape if field.is_array else _common_shape(field, slots)
        if shape is None:
            raise InputError(f"{self.path}: field {name!r} has no one shape, so it cannot be stacked")
        if len(slots) == 0:
            return np.empty((0, *shape), field.dtype)
        if not field.is_array and (slots["mode"] == layout.JPEG_MODE).any():
            return np.stack([self.read(name, index) for index in np.arange(len(self))[indices]])
        windows = sliding_window_view(self.content, int(self._lengths[name][indices][0]))
        return windows[slots["pointer"]].view(field.dtype).reshape(len(slots), *shape)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of every value of an array or image field, or None if there is no one shape."""
        field = self.fields[name]
        return field.shape if field.is_array else _common_shape(field, self._records[name])


def _common_shape(field: Field, slots: np.ndarray) -> tuple[int, ...] | None:
    if field.type is not FieldType.RGB_IMAGE or len(slots) == 0:
        return None
    if np.ptp(slots["height"]) or np.ptp(slots["width"]):
        return None
    return int(slots["height"][0]), int(slots["width"][0]), 3


def _map(path: Path) -> np.ndarray:
    size = path.stat().st_size
    if size < layout.HEADER.itemsize:
        raise InputError(f"it is cut short, or is not a .beton file: it has only {size} bytes")
    with path.open("rb") as stream:
        return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _read_header(content: np.ndarray) -> tuple[int, int, int]:
    """The numbers of fields and of samples, and where the allocation table starts."""
    if content[:2].tobytes() == _GZIP_MAGIC:
        raise InputError("it is gzipped. Unpack it with gunzip first.")
    version, fields, _, samples, table_start = content[: layout.HEADER.itemsize].view(layout.HEADER).item()
    if version != layout.VERSION:
        raise InputError(f"it is not a .beton file of version {layout.VERSION}: it claims version {version}")
    if table_start == 0:
        raise InputError("it is unfinished: its writer stopped before the end. Write it again.")
    if table_start > len(content):
        raise InputError(f"it is cut short: it has {len(content):,} bytes of at least {table_start:,}")
    if not 0 < fields <= MAX_FIELDS or layout.records_start(fields) > table_start:
        raise InputError(f"its header is damaged: it claims {fields:,} fields")
    return fields, samples, table_start


def _read_fields(descriptors: np.ndarray) -> dict[str, Field]:
    fields = [layout.parse_field(descriptor) for descriptor in descriptors.view(layout.DESCRIPTOR)]
    names = [field.name for field in fields]
    if len(set(names)) < len(names):
        raise InputError(f"its fields do not have distinct names: {names}")
    return dict(zip(names, fields, strict=True))


def _read_table(content: np.ndarray, data_start: int, data_end: int) -> np.ndarray:
    """The allocations that are not empty, sorted by pointer."""
    if (len(content) - data_end) % layout.ALLOCATION.itemsize:
        raise InputError("it is cut short or damaged: its allocation table ends in the middle of an entry")
    table = content[data_end:].view(layout.ALLOCATION)
    table = table[table["length"] != 0]
    pointers, lengths = table["pointer"], table["length"]
    if ((pointers < data_start) | (lengths < 0) | (lengths > data_end - pointers)).any():
        raise InputError("it is damaged: a pointer in its allocation table leads outside the data")
    table = table[np.argsort(pointers, kind="stable")]
    # Samples that share their bytes would let a small file stand for any amount of data.
    if (np.diff(table["pointer"]) < table["length"][:-1]).any():
        raise InputError("it is damaged: two entries of its allocation table overlap")
    return table


def _payload_lengths(field: Field, slots: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Each sample's length in bytes, once its slot and the allocation table are seen to agree."""
    places = np.searchsorted(table["pointer"], slots["pointer"])
    entries = np.append(table, np.array((-1, -1, 0), layout.ALLOCATION))[places]
    listed = (entries["pointer"] == slots["pointer"]) & (entries["sample"] == np.arange(len(slots)))
    lengths = entries["length"]
    if field.is_array:
        fits = lengths == field.array_bytes
    elif field.type is FieldType.RGB_IMAGE:
        pixels = slots["height"].astype(np.int64) * slots["width"]
        is_jpeg, is_raw = slots["mode"] == layout.JPEG_MODE, slots["mode"] == layout.RAW_MODE
        _refuse_any(~(is_jpeg | is_raw), field, "is damaged: it is neither raw nor JPEG")
        _refuse_any(is_jpeg & (pixels > MAX_PIXELS), field, f"is a JPEG of over {MAX_PIXELS:,} pixels")
        fits = (pixels > 0) & (is_jpeg | (lengths == 3 * pixels))
    else:
        is_empty = slots["length"] == 0
        listed, lengths = listed | is_empty, np.where(is_empty, 0, lengths)
        fits = lengths == slots["length"]
    _refuse_any(
        ~listed, field, "has a pointer that is not in the allocation table: the file is cut or damaged"
    )
    _refuse_any(~fits, field, "is damaged: its size does not match its data")
    return lengths


def _refuse_any(is_bad: np.ndarray, field: Field, cause: str) -> None:
    if is_bad.any():
        raise InputError(f"field {field.name!r} of sample {is_bad.argmax()} {cause}")


def _decode_json(payload: np.ndarray) -> Any:
    try:
        return json.loads(payload.tobytes().rstrip(b"\0").decode())
    except (ValueError, RecursionError) as error:
        raise InputError(f"damaged JSON ({error})") from error


def _decode_jpeg(payload: np.ndarray, height: int, width: int) -> np.ndarray:
    try:
        image = JpegImageFile(io.BytesIO(payload.data))
        # The record's size passed the limit, so comparing before decoding stops a bomb.
        if image.size != (width, height):
            raise ValueError(f"it claims {image.height}x{image.width} pixels, its record {height}x{width}")
        return np.array(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"damaged JPEG ({error})") from error
