"""The `ffcv` loader: ffcv's Loader reads, decodes and resizes a .beton file, in our order and our boxes."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastcore_at.loaders.beton.layout import JPEG_MODE
from fastcore_at.loaders.beton.store import BetonStore
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.parallel import Workers
from fastcore_at.loaders.streaming.jpeg import size_offset
from fastcore_at.loaders.streaming.slots import Slot

# A batch takes all the workers, and numba's simplest thread pool aborts if two threads enter it.
_ONE_AT_A_TIME = threading.Lock()


@contextlib.contextmanager
def keeping_thread_count() -> Iterator[None]:
    """ffcv sets PyTorch's thread count for the whole process: on import, and for each Loader."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


with keeping_thread_count():
    import numba
    from ffcv.fields.rgb_image import SimpleRGBImageDecoder
    from ffcv.libffcv import imdecode, resize_crop
    from ffcv.loader import Loader
    from ffcv.loader.epoch_iterator import EpochIterator
    from ffcv.pipeline.allocation_query import AllocationQuery
    from ffcv.pipeline.compiler import Compiler


class _BoxDecoder(SimpleRGBImageDecoder):
    """ffcv's resized-crop decoder draws its own boxes, unseeded, and ignores a JPEG's errors."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self._shape = height, width, 3

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, tuple[Any, ...]]:
        pixel = np.dtype(np.uint8)
        images, boxes = AllocationQuery(self._shape, pixel), AllocationQuery((4,), np.dtype(np.int64))
        state = replace(previous_state, jit_mode=True, shape=self._shape, dtype=pixel)
        return state, (images, boxes, AllocationQuery((), np.dtype(bool)))

    def generate_code(self) -> Callable[..., Any]:
        read, each = self.memory_read, Compiler.get_iterator()
        decode_jpeg, resize, find_size = map(Compiler.compile, (imdecode, resize_crop, size_offset))

        def decode(rows: Any, memory: Any, metadata: Any, storage: Any) -> Any:
            images, boxes, done = memory
            for place in each(len(rows)):
                field = metadata[rows[place]]
                content = read(field["data_ptr"], storage)
                height, width = np.int64(field["height"]), np.int64(field["width"])
                top, left = boxes[place, 0], boxes[place, 1]
                bottom, right = top + boxes[place, 2], left + boxes[place, 3]
                done[place] = field["mode"] != JPEG_MODE
                if done[place]:
                    resize(content.reshape(height, width, 3), top, bottom, left, right, images[place])
                    continue
                # On a JPEG of another size, the decoder fills a part of the pixels and reports success.
                at = find_size(content)
                size = content[at : at + 4]
                if at and (256 * size[0] + size[1], 256 * size[2] + size[3]) == (height, width):
                    pixels = np.empty((height, width, 3), np.uint8)
                    if (
                        decode_jpeg(content, pixels, height, width, height, width, 0, 0, 1, 1, False, False)
                        == 0
                    ):
                        resize(pixels, top, bottom, left, right, images[place])
                        done[place] = True
            return images

        decode.is_parallel = True  # type: ignore[attr-defined]
        return decode


class _OnDemand(EpochIterator):
    """Runs a batch when asked. ffcv's own thread would hang its reader on an error, and outlive a `break`."""

    def start(self) -> None:
        # ffcv's streams come from the pool that the capture stream does.
        self.cuda_streams: list[None] = [None] * len(self.cuda_streams)


class FfcvDecoder:
    def __init__(self, data: LazySet, batch_size: int, device: torch.device, workers: Workers) -> None:
        store = data.store
        assert isinstance(store, BetonStore)
        self._workers = min(workers.count, numba.config.NUMBA_NUM_THREADS)
        pipelines = dict.fromkeys(store.file.fields) | {store.image.name: [_BoxDecoder(*data.shape[1:])]}
        if not store.file.is_still_there():
            raise RuntimeError(f"it opens {store.file.path} by its name, and that is now another file")
        # It makes streams on whichever GPU is current.
        with keeping_thread_count(), torch.cuda.device(device if device.type == "cuda" else -1):
            try:
                loader = Loader(
                    str(store.file.path),
                    batch_size,
                    self._workers,
                    True,
                    seed=0,
                    pipelines=pipelines,
                    batches_ahead=0,
                )
            except Exception as error:
                # It reads parts of the header that we have no use for.
                raise RuntimeError(f"it cannot open {store.file.path}: {error}") from error
            if loader.reader.handlers.keys() != pipelines.keys():
                raise RuntimeError(f"it reads other field names in {store.file.path} than we do")
            self._batches = _OnDemand(loader, [])
        ((_, boxes, done),) = self._batches.memory_allocations["operation"].values()
        self._boxes, self._done = boxes[0], done[0]

    def decode(self, rows: np.ndarray, boxes: np.ndarray, slot: Slot, first: int) -> np.ndarray:
        with _ONE_AT_A_TIME:
            numba.set_num_threads(self._workers)
            self._boxes[: len(rows)] = boxes
            (images,) = self._batches.run_pipeline(0, rows, 0, None)
            done = self._done[: len(rows)].copy()
            part = slice(first, first + int(done.sum()))
            slot.host.images.numpy()[part] = images if done.all() else images[done]
        slot.upload(part)
        return done
