"""What a step costs besides its time: memory, and the compile caches that its start fills."""

import gc
import itertools
import os
from pathlib import Path

import torch
import triton
from torch._inductor.runtime.runtime_utils import cache_dir as inductor_cache
from torch.profiler import ProfilerActivity, profile

from benchmarks.report import Entry
from benchmarks.timing import Action
from fastcore_at.kernels.network.choices import cache_folder as tuning_cache
from fastcore_at.training.usage import graph_bytes


def place_caches(folder: Path | None) -> None:
    """Keep every compile cache under `folder`, or else where it is now."""
    if folder is not None:
        for variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FASTCORE_AT_CACHE"):
            os.environ[variable] = str(folder.resolve() / variable.lower())
    # Unless this is set, torch.compile moves Triton's cache in mid-run.
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)


def cache_entries() -> int:
    folders = (Path(triton.knobs.cache.dir), tuning_cache())
    graphs = Path(inductor_cache()).glob("fxgraph/*/*")
    return sum(1 for _ in itertools.chain(graphs, *(folder.glob("*") for folder in folders)))


def cache_state(entries_before: int) -> str:
    """How a start found the caches. It is warm only if it had nothing to add."""
    if entries_before == 0:
        return "cold"
    return "warm" if cache_entries() == entries_before else "partly warm"


class MemoryMeter:
    """Make it before a step is built. Other steps may be alive, but must not run until it has been read."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            self._allocated, self._pooled = _settle()

    def read(self, step: Action) -> Entry:
        """On a GPU, all that the step needs, model included. On the CPU, its peak above its resting state."""
        if not self._on_gpu:
            return {"peak_mb": _cpu_peak(step) / 1e6}
        starting = torch.cuda.max_memory_allocated() - self._allocated
        pooled = _settle()[1] - self._pooled
        step()
        peak = torch.cuda.max_memory_allocated() - self._allocated + pooled
        return {"peak_mb": peak / 1e6, "start_peak_mb": max(starting, peak) / 1e6}


def _settle() -> tuple[int, int]:
    """Bytes in tensors, and those that graphs hold besides."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated(), graph_bytes(torch.device("cuda"))


def _cpu_peak(step: Action) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    assert trace.profiler is not None
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)
