"""Write images as ffcv's own writer does with one process, holding none but the one at hand."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.beton import layout
from fastcore_at.loaders.beton.layout import Field, FieldType

# The range that ffcv writes. Small pages keep small sets small, since every page is written in full.
MIN_PAGE_SIZE, MAX_PAGE_SIZE = 1 << 21, 1 << 31
MAX_RGB_SIDE = np.iinfo(np.uint16).max


class Payload(NamedTuple):
    mode: int
    height: int
    width: int
    content: bytes


def write_beton(
    path: Path, image: Field, payloads: Iterable[Payload], labels: np.ndarray, largest: int
) -> None:
    """Write the fields `image` and `label`. `largest` bounds a payload's bytes, and so sets the page size."""
    fields = [image, Field("label", FieldType.INT)]
    page_size = max(MIN_PAGE_SIZE, 1 << (largest - 1).bit_length())
    if page_size > MAX_PAGE_SIZE:
        raise InputError(f"an image of {largest:,} bytes does not fit in a .beton page")
    records, table = (
        np.zeros(len(labels), layout.record_type(fields)),
        np.zeros(len(labels), layout.ALLOCATION),
    )
    records["label"], slots = labels, records["image"]
    end = layout.round_up(layout.records_start(len(fields)) + records.nbytes, page_size)

    with path.open("wb", buffering=MIN_PAGE_SIZE) as stream:
        for index, (mode, height, width, content) in enumerate(payloads):
            if len(content) > page_size:
                raise InputError(
                    f"image {index} is far larger than the others. Cap the size with --max-side."
                )
            if end % page_size == 0 or end % page_size + len(content) > page_size:
                end = stream.seek(layout.round_up(end, page_size))
            slots[index] = (end,) if image.is_array else (mode, width, height, end)
            table[index] = index, end, len(content)
            end += stream.write(content)
        table_start = stream.seek(layout.round_up(end, page_size))
        stream.write(table.data)
        stream.seek(layout.HEADER.itemsize)
        stream.writelines([*map(layout.describe_field, fields), records.tobytes()])
        # Last, so that no reader takes the file of a killed writer for a whole one.
        stream.seek(0)
        header = layout.VERSION, len(fields), page_size, len(labels), table_start
        stream.write(np.array(header, layout.HEADER).tobytes())
