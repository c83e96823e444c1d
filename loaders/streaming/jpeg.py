"""The short way for plain JPEG files, which are most of any large set."""

import struct

import numpy as np
from PIL import Image

from fastcore_at.errors import InputError
from fastcore_at.loaders.stores import Store

_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
# Tables, the restart interval, comments and metadata.
_PREAMBLE = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}


def plain_jpeg(store: Store, row: int) -> np.ndarray | None:
    """A row's bytes, if any decoder may have them. Otherwise the store's own `read` must judge the row."""
    try:
        content = store.jpeg(row)
    except InputError:
        return None
    if content is None or store.sizes is None:
        return None
    # Copying frees the GIL, so other threads run while a mapped file is read from the disk.
    encoded = np.frombuffer(content, np.uint8).copy()
    # Decoders allocate whatever a damaged header claims.
    return encoded if _claimed_size(encoded.data) == store.sizes[row].tolist() else None


def decode_box(encoded: np.ndarray, box: list[int]) -> np.ndarray | None:
    """A box of the pixels that `Image.open` would give, or None if the file is damaged or CMYK.

    Pillow holds the GIL to parse a header and to copy pixels out, which caps the threads that help.
    This does none of the first, and the least of the second.
    """
    (top, left, height, width), size = box, _claimed_size(encoded.data)
    assert size is not None
    try:
        image = Image.frombytes("RGB", (size[1], size[0]), encoded.data, "jpeg", "RGB", "")
    except (OSError, ValueError):
        return None
    return np.asarray(image.crop((left, top, left + width, top + height)))


def _claimed_size(content: memoryview) -> list[int] | None:
    """Height and width, unless anything unusual comes before them, which a decoder might read otherwise."""
    at = 2
    while at + 9 <= len(content):
        marker, length, _, height, width = struct.unpack_from(">HHBHH", content, at)
        if marker in _FRAMES:
            return [height, width]
        if marker not in _PREAMBLE or length < 2:
            break
        at += 2 + length
    return None
