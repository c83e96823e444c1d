"""The short way for plain JPEG files, which are most of any large set."""

import numpy as np
from PIL import Image

from fastcore_at.errors import InputError
from fastcore_at.loaders.stores import Store

_FRAMES = (0xC0, 0xC1, 0xC2)
# Tables, the restart interval, comments and metadata.
_PREAMBLE = (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))
# Colour is interpolated from the rows below a pixel too.
_CONTEXT_ROWS = 8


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
    frame = _frame(encoded)
    return encoded if frame is not None and frame.tolist() == store.sizes[row].tolist() else None


def decode_box(encoded: np.ndarray, box: list[int]) -> np.ndarray | None:
    """A box of the pixels that `Image.open` would give, or None if the file is damaged or CMYK.

    Pillow holds the GIL to parse a header and to copy pixels out, which caps the threads that help.
    This does none of the first, and the least of the second.
    """
    (top, left, height, width), frame = box, _frame(encoded)
    assert frame is not None
    stored_height, stored_width = frame.tolist()
    # Told that the image ends below the box, the decoder skips the rest.
    frame[0] = rows = min(stored_height, top + height + _CONTEXT_ROWS)
    image = Image.new("RGB", (stored_width, rows), None)
    try:
        image.frombytes(encoded.data, "jpeg", "RGB", "")
    except (OSError, ValueError):
        return None
    finally:
        frame[0] = stored_height
    return np.asarray(image.crop((left, top, left + width, top + height)))


def size_offset(encoded: memoryview | np.ndarray) -> int:
    """Where the height and width are, or 0 if something that a decoder might read otherwise comes first.

    The ffcv loader compiles this with numba.
    """
    at = 2
    # DALI picks its decoder by the first bytes.
    if len(encoded) > at and encoded[0] == 0xFF and encoded[1] == 0xD8:
        while at + 9 <= len(encoded) and encoded[at] == 0xFF:
            marker, length = encoded[at + 1], 256 * encoded[at + 2] + encoded[at + 3]
            if marker in _FRAMES:
                return at + 5
            if marker not in _PREAMBLE or length < 2:
                break
            at += 2 + length
    return 0


def _frame(encoded: np.ndarray) -> np.ndarray | None:
    """A view of the height and width."""
    return encoded[at : at + 4].view(">u2") if (at := size_offset(encoded.data)) else None
