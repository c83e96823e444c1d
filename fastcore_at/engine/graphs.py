"""Records CUDA graphs, and leaves PyTorch usable when a capture fails."""

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from fastcore_at.engine.loops import Action
from fastcore_at.kernels.fallback import FastPathError

# PyTorch hands out this many streams in turn, and then the same ones again.
_POOLED_STREAMS = 32
_SYNC_WARNING = "called a synchronizing CUDA operation"

_owners: weakref.WeakValueDictionary[torch.cuda.Stream, "CudaGraphs"] = weakref.WeakValueDictionary()


class CudaGraphs:
    """Records graphs on one side stream. They share a memory pool, so they must keep no outputs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # All live as long as any does, failed ones too: destroying one frees their stream's cuBLAS workspace.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool: Any = None
        self.expected_bytes = 0
        """The most that the next graph's tensors take at once, if that is known."""

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """One that no other live graphs are on, or the first to go would free the others' workspace."""
        for turn in range(2 * _POOLED_STREAMS):
            if turn == _POOLED_STREAMS:
                # An owner may be garbage, as when a model held its own loss. Python seldom looks for that.
                gc.collect()
            if _owners.setdefault(stream := torch.cuda.Stream(self._device), self) is self:
                return stream
        raise FastPathError(f"all {_POOLED_STREAMS} streams hold other graphs")

    def has_stream(self) -> bool:
        """Whether it can record at all."""
        with contextlib.suppress(FastPathError):
            return self._stream is not None
        return False

    @property
    def recorded(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """Free the graphs and their pool. None of their replays may be kept."""
        self._graphs, self._pool = [], None

    @contextlib.contextmanager
    def warming(self) -> Iterator[None]:
        """Run on the capture stream, so that per-stream workspaces exist before the capture."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    @contextlib.contextmanager
    def forbidding_syncs(self) -> Iterator[None]:
        """A sync raises, as it would break a capture. PyTorch's own "error" mode would hit every thread."""
        before, thread, show = torch.cuda.get_sync_debug_mode(), threading.get_ident(), warnings.showwarning

        def on_warning(message: Warning | str, *details: Any, **named: Any) -> None:
            if _SYNC_WARNING not in str(message):
                show(message, *details, **named)
            # Autograd runs a CUDA backward pass on a thread of its own.
            elif threading.get_ident() == thread or torch._C._current_graph_task_id() >= 0:
                raise RuntimeError(_SYNC_WARNING)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            warnings.filterwarnings("always", f".*{_SYNC_WARNING}")
            warnings.showwarning = on_warning
            try:
                torch.cuda.set_sync_debug_mode("warn")
                yield
            finally:
                torch.cuda.set_sync_debug_mode(before)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Action]:
        """Captures the block. What it yields replays it afterwards."""
        is_first, self._pool = self._pool is None, self._pool or torch.cuda.graph_pool_handle()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        causes: list[BaseException] = []
        # torch.cuda.graph does not leave the stream if the capture cannot be ended.
        with _without_collector(), torch.cuda.stream(self._stream):
            try:
                # thread_local: a data loader's threads may call CUDA meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    try:
                        if is_first:
                            self._reserve()
                        yield graph.replay
                    except BaseException as cause:
                        causes.append(cause)
                        raise
            except BaseException:
                self._recover(graph)
                if causes:
                    # Ending a capture in mid-step often fails too, which must not hide Ctrl-C or the cause.
                    raise causes.pop() from None
                raise

    def record(self, action: Action) -> Action:
        with self.recording() as replay:
            action()
        return replay

    def _reserve(self) -> None:
        """Start the pool as one piece. The allocator never joins two, so small ones would lie unused."""
        largest_split = torch.cuda.memory_stats(self._device).get("max_split_size", 0)
        if not 0 <= largest_split <= self.expected_bytes:
            torch.UntypedStorage(self.expected_bytes, device=self._device)

    def _recover(self, graph: torch.cuda.CUDAGraph) -> None:
        if torch.cuda.is_current_stream_capturing():
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
        index = torch.cuda.current_device() if self._device.index is None else self._device.index
        try:
            torch._C._cuda_endAllocateToPool(index, self._pool)
        except RuntimeError:
            return
        # When CUDA rejects a capture, torch 2.11 leaves its allocators and its generator inside it.
        torch._C._cuda_releasePool(index, self._pool)
        self._pool = None
        self._graphs.append(healing := torch.cuda.CUDAGraph())
        with torch.cuda.graph(healing, None, self._stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=self._device)


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """It could destroy some other graph, which would invalidate a capture."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()
