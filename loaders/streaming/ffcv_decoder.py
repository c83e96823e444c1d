"""The `ffcv` loader: ffcv's native decoder and resizer, on a .beton file, in our order and our boxes.

ffcv's Loader is not used. It opens the file again by name and trusts it, draws its own boxes unseeded,
ignores a JPEG's errors, and calls CUDA on whichever GPU is current.
"""

import numba
import numpy as np
import torch

from fastcore_at.loaders.beton.store import BetonStore
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.parallel import Workers
from fastcore_at.loaders.streaming.jpeg import size_offset
from fastcore_at.loaders.streaming.slots import Slot

# Importing ffcv sets PyTorch's thread count for the whole process.
_threads = torch.get_num_threads()
try:
    from ffcv.libffcv import imdecode, resize_crop
finally:
    torch.set_num_threads(_threads)

_imdecode, _resize_crop, _size_offset = map(numba.njit, (imdecode, resize_crop, size_offset))


@numba.njit(nogil=True)
def _decode(
    file: np.ndarray, tasks: np.ndarray, places: np.ndarray, out: np.ndarray, done: np.ndarray
) -> None:
    for place in places:
        start, end, is_jpeg, height, width, top, left, rows, columns = tasks[place]
        content = file[start:end]
        if not is_jpeg:
            _resize_crop(content.reshape(height, width, 3), top, top + rows, left, left + columns, out[place])
            done[place] = True
            continue
        # Given a file of another size, the decoder fills only a part of the pixels and reports success.
        size = content[_size_offset(content) :]
        if len(size) < len(content) and (256 * size[0] + size[1], 256 * size[2] + size[3]) == (height, width):
            pixels = np.empty((height, width, 3), np.uint8)
            if _imdecode(content, pixels, height, width, height, width, 0, 0, 1, 1, False, False) == 0:
                _resize_crop(pixels, top, top + rows, left, left + columns, out[place])
                done[place] = True


class FfcvDecoder:
    def __init__(self, data: LazySet, batch_size: int, device: torch.device, workers: Workers) -> None:
        assert isinstance(data.store, BetonStore)
        self._store, self._workers = data.store, workers

    def decode(self, rows: np.ndarray, boxes: np.ndarray, slot: Slot, first: int) -> np.ndarray:
        store, out = self._store, slot.host.images.numpy()[first : first + len(rows)]
        sizes, done = store.sizes[rows], np.zeros(len(rows), bool)
        tasks = np.column_stack([store.file.spans(store.image.name, rows), store.is_jpeg[rows], sizes, boxes])
        self._workers.share(
            lambda places: _decode(store.file.content, tasks, np.array(places), out, done),
            len(rows),
            max(sizes.prod(1).mean(), out.shape[1] * out.shape[2]),
        )
        if not done.all():
            out[: done.sum()] = out[done]
        slot.upload(slice(first, first + int(done.sum())))
        return done
