"""Write a set as ffcv's own writer does with one process."""

from pathlib import Path

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.beton import layout
from fastcore_at.loaders.beton.layout import Field, FieldType
from fastcore_at.loaders.imageset import ImageSet

# The range that ffcv writes. Small pages keep small sets small, since every page is written in full.
MIN_PAGE_SIZE, MAX_PAGE_SIZE = 1 << 21, 1 << 31
_MAX_RGB_SIDE = np.iinfo(np.uint16).max


def write_beton(path: Path, data: ImageSet) -> None:
    """Write the fields `image` and `label`."""
    image = _image_field(data.images)
    fields = [image, Field("label", FieldType.INT)]
    image_bytes = data.images[0].nbytes
    page_size = max(MIN_PAGE_SIZE, 1 << (image_bytes - 1).bit_length())
    if page_size > MAX_PAGE_SIZE:
        raise InputError(f"an image of {image_bytes:,} bytes does not fit in a .beton page")
    per_page = page_size // image_bytes

    records = np.zeros(len(data), layout.record_type(fields))
    data_start = layout.round_up(layout.records_start(len(fields)) + records.nbytes, page_size)
    table = np.zeros(len(data), layout.ALLOCATION)
    table["sample"], table["length"] = np.arange(len(data)), image_bytes
    page, place = np.divmod(table["sample"], per_page)
    table["pointer"] = data_start + page * page_size + place * image_bytes
    table_start = data_start + (page[-1] + 1) * page_size

    records["label"], slots = data.labels, records["image"]
    slots["pointer"] = table["pointer"]
    if image.type is FieldType.RGB_IMAGE:
        slots["mode"] = layout.RAW_MODE
        _, slots["height"], slots["width"] = data.shape
    header = np.array((layout.VERSION, len(fields), page_size, len(data), table_start), layout.HEADER)

    with path.open("wb") as stream:
        stream.writelines([header.tobytes(), *map(layout.describe_field, fields), records.tobytes()])
        for first in range(0, len(data), per_page):
            stream.seek(table["pointer"][first])
            stream.write(data.images[first : first + per_page].data)
        stream.seek(table_start)
        stream.write(table.tobytes())


def _image_field(images: np.ndarray) -> Field:
    _, height, width, channels = images.shape
    if images.dtype == np.uint8 and channels == 3 and max(height, width) <= _MAX_RGB_SIDE:
        return Field("image", FieldType.RGB_IMAGE)
    return Field("image", FieldType.NDARRAY, images.shape[1:], images.dtype.str, channels_last=True)
