"""The `torch` loader: our own readers, on threads. It also reads whatever ffcv or DALI cannot."""

import math
from concurrent.futures import Executor

import numpy as np

from fastcore_at.loaders.beton.store import BetonStore
from fastcore_at.loaders.decoding import decode
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.stacking import fit
from fastcore_at.loaders.stores import ArrayStore, Store
from fastcore_at.loaders.streaming.crops import boxes_of, random_boxes, resize
from fastcore_at.loaders.streaming.jpeg import decode_box, plain_jpeg

# Handing a thread fewer pixels than this costs more than it saves.
_PIXELS_A_TASK = 1 << 18
# A large JPEG is decoded smaller, but its box keeps this many times the side that is needed.
_SPARE = 2


class HostReader:
    def __init__(self, data: LazySet, least_area: float, pool: Executor, workers: int) -> None:
        self._data, self._least_area, self._pool, self._workers = data, least_area, pool, workers
        sizes = data.store.sizes
        stored = _PIXELS_A_TASK if sizes is None else math.prod(sizes.mean(0))
        self._tasks_a_sample = max(stored, math.prod(data.shape[1:])) / _PIXELS_A_TASK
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
                        resize(self._crop(index, box, draws[place]), out[place])
                except Exception as error:  # A user's Dataset may raise anything.
                    failures[place] = str(error) or type(error).__name__

        tasks = min(self._workers, len(indices), math.ceil(len(indices) * self._tasks_a_sample))
        parts = [range(first, len(indices), tasks) for first in range(tasks)]
        list((map if tasks == 1 else self._pool.map)(read_part, parts))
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
