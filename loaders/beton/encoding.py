"""Turn a set's images into the payloads of a .beton file."""

import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fastcore_at.errors import InputError
from fastcore_at.loaders.beton import layout
from fastcore_at.loaders.beton.layout import Field, FieldType
from fastcore_at.loaders.beton.writer import MAX_RGB_SIDE, MIN_PAGE_SIZE, Payload
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.lazyset import Data, LazySet
from fastcore_at.loaders.stacking import resize

_USUAL_QUALITY = 90
# A large Dataset does not list its sizes, so its pages have room for an image this many times its first.
_ROOM_FOR_UNSEEN = 16


@dataclass(frozen=True)
class Encoder:
    """With `stored_sizes`, a lazy set's images keep their sizes. Otherwise they are as a model sees them."""

    data: Data
    stored_sizes: bool
    jpeg: bool = False
    quality: int | None = None
    max_side: int | None = None

    def field(self) -> Field:
        channels, height, width = self.data.shape
        height, width = self._capped(height, width)
        if self._dtype == np.uint8 and channels == 3 and max(height, width) <= MAX_RGB_SIDE:
            return Field("image", FieldType.RGB_IMAGE)
        if self.jpeg:
            raise InputError(
                f"JPEG is for 8-bit RGB images, and these are {channels}x{height}x{width} {self._dtype}"
            )
        return Field(
            "image", FieldType.NDARRAY, (height, width, channels), self._dtype.str, channels_last=True
        )

    def largest(self) -> int:
        """A bound on a payload's bytes."""
        channels, height, width = self.data.shape
        pixels = height * width
        if isinstance(self.data, LazySet) and self.stored_sizes:
            sizes = self.data.store.sizes
            pixels = pixels * _ROOM_FOR_UNSEEN if sizes is None else int(sizes.prod(axis=1).max())
        if self.max_side:
            pixels = min(pixels, self.max_side**2)
        # Noise at the highest quality makes a JPEG larger than its pixels.
        return pixels * channels * self._dtype.itemsize * (2 if self.jpeg else 1)

    def encode(self, part: slice) -> list[Payload]:
        data = self.data
        if isinstance(data, ImageSet):
            return [self._encode(pixels) for pixels in data.images[part]]
        if not self.stored_sizes or (data.store.shape and not (self.jpeg or data.image_size)):
            return [self._encode(pixels) for pixels in data.block(part)]
        return [
            self._copy(data, row) or self._encode(data.store.read(row)) for row in data.rows[part].tolist()
        ]

    @property
    def _dtype(self) -> np.dtype:
        return self.data.images.dtype if isinstance(self.data, ImageSet) else np.dtype(np.uint8)

    def _capped(self, height: int, width: int) -> tuple[int, int]:
        scale = min(1, (self.max_side or math.inf) / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _copy(self, data: LazySet, row: int) -> Payload | None:
        """A JPEG file that need not change goes in as it is, and so loses nothing."""
        if not self.jpeg or self.quality is not None or data.store.sizes is None:
            return None
        height, width = data.store.sizes[row].tolist()
        content = data.store.jpeg(row) if self._capped(height, width) == (height, width) else None
        # Its metadata can outweigh the picture.
        if content is None or len(content) > max(MIN_PAGE_SIZE, 3 * height * width):
            return None
        return Payload(layout.JPEG_MODE, height, width, bytes(content))

    def _encode(self, pixels: np.ndarray) -> Payload:
        height, width = self._capped(*pixels.shape[:2])
        if (height, width) != pixels.shape[:2]:
            pixels = resize(pixels[None], height, width)[0]
        if not self.jpeg:
            return Payload(layout.RAW_MODE, height, width, pixels.tobytes())
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "JPEG", quality=self.quality or _USUAL_QUALITY)
        return Payload(layout.JPEG_MODE, height, width, encoded.getvalue())
