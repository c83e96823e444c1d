"""From an image file's bytes to pixels, the same way for every source and loader."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import rounded_to_levels

MAX_PIXELS = 1 << 26
MAX_FILE_BYTES = 1 << 30
# Not all of Pillow's formats: it hands some, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "WEBP", "TIFF", "JPEG2000", "AVIF")
_GREY_MODES = ("1", "L", "I", "F")
# By EXIF orientation. ImageOps.exif_transpose also writes the other tags back, and fails on broken ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Facts(NamedTuple):
    height: int
    width: int
    is_plain_jpeg: bool
    """Whether any JPEG decoder gives our pixels: the file is RGB or grey, and upright."""
    peak: int


def decode(content: bytes | memoryview, at_least: int | None = None) -> np.ndarray:
    """Upright H x W x 3 uint8. With `at_least`, a JPEG may shrink while its sides stay that long."""
    with _opened(content) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        return _upright_rgb(image)


def examine(content: bytes, room: int) -> tuple[Facts, np.ndarray | None]:
    """Prove that a file decodes, and give its pixels if they fit in `room` bytes.

    A larger JPEG is decoded at an eighth of its size, which still reads all of it.
    """
    with _opened(content) as image:
        width, height = image.size
        if not (is_kept := 3 * width * height <= room):
            image.draft(None, (1, 1))
        pixels, turn = _upright_rgb(image), _turn(image)
        if image.format not in ("JPEG", "MPO"):
            height, width, _ = pixels.shape
        elif turn in (_TURNS[5], _TURNS[6], _TURNS[7], _TURNS[8]):
            height, width = width, height
        is_plain = image.format == "JPEG" and image.mode in ("RGB", "L") and turn is None
        return Facts(height, width, is_plain, int(pixels.max())), pixels if is_kept else None


def is_image_file(path: str) -> bool:
    """By its first bytes, for a file whose name does not say."""
    try:
        Image.open(path, formats=_FORMATS).close()
    except Exception as error:  # Any other failure is a damaged image, which `examine` will name.
        return not isinstance(error, Image.UnidentifiedImageError)
    return True


def pillow_pixels(image: Image.Image) -> np.ndarray:
    """H x W x C at the image's own depth: grey stays grey, the rest becomes RGB, and alpha is dropped."""
    if image.mode == "P":
        # Pillow warns when a palette with transparency goes straight to RGB.
        image = image.convert("RGBA")
    if image.mode.partition(";")[0] not in (*_GREY_MODES, "RGB"):
        image = image.convert("L" if image.mode == "LA" else "RGB")
    pixels = np.atleast_3d(np.array(image))
    # Pillow widens a 16-bit PGM file to 32 bits.
    return pixels.astype(np.uint16) if (image.format, image.mode) == ("PPM", "I") else pixels


@contextmanager
def _opened(content: bytes | memoryview) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (InputError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"it claims over {MAX_PIXELS:,} pixels, so it is not decoded") from error
    except Image.UnidentifiedImageError as error:
        raise InputError("it is not an image in a format that can be read") from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise InputError(f"it is a damaged image ({error})") from error


def _upright_rgb(image: Image.Image) -> np.ndarray:
    # Loading comes first, because Pillow turns a TIFF file itself, and then drops the tag.
    image.load()
    turn = _turn(image)
    pixels = rounded_to_levels(pillow_pixels(image if turn is None else image.transpose(turn)))
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF data does not make the picture bad. ImageNet has some.
        return None
