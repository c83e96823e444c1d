"""Small sets and hand-built files for the loader tests."""

import io
import struct

import numpy as np
from PIL import Image

from fastcore_at.loaders import ImageSet
from fastcore_at.loaders.beton import layout
from fastcore_at.loaders.beton.layout import Field, FieldType

IMAGE, LABEL = Field("image", FieldType.RGB_IMAGE), Field("label", FieldType.INT)


def random_set(count=12, shape=(6, 5, 3), classes=3, dtype=np.uint8, **details):
    rng = np.random.default_rng(0)
    size = (count, *shape)
    images = rng.integers(0, 256, size, np.uint8) if dtype == np.uint8 else rng.random(size, np.float32)
    return ImageSet(images, np.arange(count) % classes, **details)


def assert_same(actual, wanted):
    actual, wanted = actual.load(), wanted.load()
    np.testing.assert_array_equal(actual.images, wanted.images, strict=True)
    np.testing.assert_array_equal(actual.labels, wanted.labels, strict=True)
    assert actual.images.flags.c_contiguous and actual.images.flags.writeable
    assert actual.fingerprint() == wanted.fingerprint()


def raw(pixels):
    return layout.RAW_MODE, *pixels.shape[:2], pixels.tobytes()


def jpeg(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG")
    return layout.JPEG_MODE, *pixels.shape[:2], encoded.getvalue()


def build_beton(path, fields, samples):
    """A file with no page padding. An image is (mode, height, width, payload); other payloads are bytes."""
    records = np.zeros(len(samples), layout.record_type(fields))
    start = layout.records_start(len(fields)) + records.nbytes
    payloads = table = b""
    for index, sample in enumerate(samples):
        for field, value in zip(fields, sample, strict=True):
            pointer = start + len(payloads)
            if field.is_number:
                records[field.name][index] = value
                continue
            if field.type is FieldType.RGB_IMAGE:
                mode, height, width, value = value
                records[field.name][index] = mode, width, height, pointer
            else:
                records[field.name][index] = (pointer,) if field.is_array else (pointer, len(value))
            payloads += value
            table += struct.pack("<QQQ", index, pointer, len(value))
    header = struct.pack("<HHIQQ", 2, len(fields), 1 << 21, len(samples), start + len(payloads))
    path.write_bytes(
        b"".join([header, *map(layout.describe_field, fields), records.tobytes(), payloads, table])
    )
    return path


def smooth(height, width, seed=0):
    """A picture that JPEG keeps well, and that differs under any turn or mirror."""
    corners = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
    return np.array(Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR))


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path
