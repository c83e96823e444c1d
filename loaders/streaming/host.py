"""The `torch` loader: our own readers, on threads. It also reads whatever ffcv or DALI cannot."""

import math

import numpy as np

from fastcore_at.loaders.beton.store import BetonStore
from fastcore_at.loaders.decoding import decode
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.parallel import Workers
from fastcore_at.loaders.stacking import fit, resize
from fastcore_at.loaders.stores import ArrayStore, Store
from fastcore_at.loaders.streaming.crops import boxes_of, random_boxes
from fastcore_at.loaders.streaming.jpeg import decode_box, plain_jpeg

# A Dataset does not list its sizes. Take its images for photos.
_PIXELS_OF_UNKNOWN = 1 << 18
# A large JPEG is decoded smaller, but its box keeps this many times the side that is needed.
_SPARE = 2


class HostReader:
    def __init__(self, data: LazySet, least_area: float, workers: Workers) -> None:
        self._data, self._least_area, self._workers = data, least_area, workers
        sizes = data.store.sizes
        stored = _PIXELS_OF_UNKNOWN if sizes is None else math.prod(sizes.mean(0))
        self._pixels_each = max(stored, math.prod(data.shape[1:]))
        self._is_raw = data.store.shape == (*data.shape[1:], data.shape[0]) and _is_uncompressed(data.store)

    def read(self, indices: np.ndarray, draws: np.ndarray | None, out: np.ndarray) -> dict[int, str]:
        """Fill `out`. Returns the places of the samples that would not decode, with the causes."""
        if draws is None and self._is_raw:
            out[:] = self._data.store.read_many(self._data.rows[indices])
            return {}
        is_known = self._data.store.sizes is not None
        boxes = boxes_of(self._data, indices, draws, self._least_area).tolist() if is_known else None
        failures: dict[int, str] = {}

        def read_part(places: range) -> None:
            for place in places:
                index, box = int(indices[place]), boxes[place] if boxes else None
                try:
                    if draws is None:
                        out[place] = self._centre(index, box)
                    else:
                        out[place] = resize(self._crop(index, box, draws[place])[None], *out.shape[1:3])[0]
                except MemoryError:
                    raise
                except Exception as error:  # A user's Dataset may raise anything.
                    failures[place] = str(error) or type(error).__name__

        self._workers.share(read_part, len(indices), self._pixels_each)
        return failures

    def _centre(self, index: int, box: list[int] | None) -> np.ndarray:
        """Exactly the image that the resident loader would hold."""
        data = self._data
        encoded = plain_jpeg(data.store, int(data.rows[index]))
        if box is None or encoded is None or (pixels := decode_box(encoded, box)) is None:
            return data.fitted(index)
        return fit(pixels[None], data.image_size)[0] if data.image_size else pixels

    def _crop(self, index: int, box: list[int] | None, draws: np.ndarray) -> np.ndarray:
        data, pixels = self._data, None
        if box is None:
            pixels = data.pixels(index)
            box = random_boxes(np.array([pixels.shape[:2]]), draws[None], self._least_area)[0].tolist()
        elif (encoded := plain_jpeg(data.store, int(data.rows[index]))) is not None:
            if (shrink := min(box[2:]) // (_SPARE * max(data.shape[1:]))) > 1:
                assert data.store.sizes is not None
                stored = data.store.sizes[data.rows[index]].tolist()
                pixels = decode(encoded.data, min(stored) // shrink)
                box = [round(value * len(pixels) / stored[0]) for value in box]
            elif (part := decode_box(encoded, box)) is not None:
                return part
        top, left, height, width = box
        return (data.pixels(index) if pixels is None else pixels)[top : top + height, left : left + width]


def _is_uncompressed(store: Store) -> bool:
    return isinstance(store, ArrayStore) or (isinstance(store, BetonStore) and not store.is_jpeg.any())
