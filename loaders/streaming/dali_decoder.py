"""The `dali` loader: NVIDIA DALI decodes and resizes JPEG images, on the GPU if the step runs on one."""

import math
import queue
import warnings
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import feed_ndarray

from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.parallel import Workers
from fastcore_at.loaders.streaming.jpeg import plain_jpeg
from fastcore_at.loaders.streaming.prefetch import LANES
from fastcore_at.loaders.streaming.slots import Slot


class DaliDecoder:
    """DALI is fed the files and boxes, since its own readers cannot follow our order."""

    def __init__(self, data: LazySet, batch_size: int, device: torch.device, workers: Workers) -> None:
        self._store, self._size, self._batch_size = data.store, data.shape[1:], batch_size
        self._gpu = device.index if device.type == "cuda" else None
        self._threads = math.ceil(workers.count / LANES)
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(LANES):
            self._idle.put(self._pipeline())

    def decode(self, rows: np.ndarray, boxes: np.ndarray, slot: Slot, first: int) -> np.ndarray:
        files = [plain_jpeg(self._store, row) for row in rows.tolist()]
        done = np.array([file is not None for file in files])
        if not done.any():
            return done
        pipeline, wanted = self._idle.get(), boxes[done].astype(np.int32)
        try:
            pipeline = pipeline or self._pipeline()
            (images,) = pipeline.run(
                files=[file for file in files if file is not None],
                corners=np.ascontiguousarray(wanted[:, :2]),
                sides=np.ascontiguousarray(wanted[:, 2:]),
            )
            # With no stream given, this returns once the copy is done.
            feed_ndarray(images.as_tensor(), slot.device.images[first : first + len(wanted)])
        except Exception as error:  # DALI passes on the type of the C++ exception.
            # One damaged file ends a pipeline, and the error does not reliably say which.
            pipeline, done[:] = None, False
            cause = " ".join(str(error).split())[:300]
            warnings.warn(f"DALI failed on a batch, so it is read without DALI: {cause}", stacklevel=1)
        finally:
            self._idle.put(pipeline)
        return done

    def _pipeline(self) -> Any:
        pipeline = Pipeline(self._batch_size, self._threads, self._gpu, prefetch_queue_depth=1)
        with pipeline:
            images = fn.decoders.image_slice(
                fn.external_source(name="files", dtype=types.UINT8, ndim=1),
                start=fn.external_source(name="corners", dtype=types.INT32, ndim=1),
                shape=fn.external_source(name="sides", dtype=types.INT32, ndim=1),
                axis_names="HW",
                device="cpu" if self._gpu is None else "mixed",
                output_type=types.RGB,
                adjust_orientation=False,
                jpeg_fancy_upsampling=True,
            )
            pipeline.set_outputs(
                fn.resize(images, size=self._size, interp_type=types.INTERP_LINEAR, antialias=True)
            )
        pipeline.build()
        return pipeline
