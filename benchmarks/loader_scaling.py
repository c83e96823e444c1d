"""Time and memory of packing a set and of streaming one epoch of it, at two sizes."""

import ctypes
import gc
import multiprocessing
import re
import resource
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.loader_data import CLASSES
from benchmarks.report import Entry, recording_failure
from benchmarks.targets import scaling_targets
from fastcore_at.kernels import make_key
from fastcore_at.loaders import LazySet, open_source, pack
from fastcore_at.loaders.feeds import open_feed
from fastcore_at.loaders.order import Order
from fastcore_at.loaders.stores import ArrayStore
from fastcore_at.loaders.training_feed import Augmentation

_SMALLER = 5
# Times are the median of these. Memory is that of the first.
_REPEATS = 3


def _pack(file: Path, count: int, batch_size: int) -> None:
    # The source is one image seen many times, so that it takes no memory itself.
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    store = ArrayStore(np.broadcast_to(image, (count, *image.shape)))
    pack(LazySet.of(store, np.arange(count) % CLASSES, None), file)


def _stream(file: Path, count: int, batch_size: int) -> None:
    data, key = open_source(file), make_key(0)
    with open_feed(
        "torch", data, Order(count, batch_size), Augmentation(4, True), torch.device("cpu")
    ) as feed:
        feed.begin(0)
        for batch, size in enumerate(feed.order.sizes):
            feed.ready(batch)
            feed.draw(size, key)


def _own_megabytes() -> float:
    """Pages of mapped files are left out: the system takes those back when it needs them."""
    found = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def _costs(work: Callable[[Path, int, int], None], file: Path, count: int, batch_size: int) -> Entry:
    # A rehearsal, so that what loads or compiles once is not counted.
    for rehearsal in (_pack, _stream):
        rehearsal(file.with_stem("rehearsal"), batch_size, batch_size)
    # Otherwise a small set fits in the heap that the rehearsal freed, and seems to take nothing.
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    seen, finished = [_own_megabytes()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.005):
            seen.append(_own_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    costs = []
    for _ in range(_REPEATS):
        before = resource.getrusage(resource.RUSAGE_SELF)[:2], time.perf_counter()
        work(file, count, batch_size)
        finished.set()
        used = np.subtract(resource.getrusage(resource.RUSAGE_SELF)[:2], before[0])
        costs.append([*used, time.perf_counter() - before[1]])
    user, system, elapsed = np.median(costs, axis=0).tolist()
    times = {"seconds": elapsed, "user_seconds": user, "system_seconds": system}
    return times | {"peak_mb": max(seen) - seen[0], "file_mb": file.stat().st_size / 1e6}


def measure(count: int, batch_size: int, scratch: Path) -> Entry:
    """Each measurement has a new process, since an old one's heap has room to spare."""
    runs: list[Entry] = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for images in (max(count // _SMALLER, 1), count):
            for name, work in (("pack", _pack), ("stream", _stream)):
                runs.append(run := {"name": name, "images": images})
                with recording_failure(run):
                    run |= pool.submit(_costs, work, scratch / "scaling.beton", images, batch_size).result()
    return {"name": "scaling", "runs": runs, "targets": scaling_targets(runs)}
