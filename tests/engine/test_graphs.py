"""CudaGraphs when a capture fails: on a GPU, and against a stand-in for what PyTorch keeps track of."""

import contextlib
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastcore_at.engine import graphs as module
from fastcore_at.engine.capture import capture
from fastcore_at.engine.graphs import CudaGraphs
from fastcore_at.engine.trials import PeakMemory
from fastcore_at.kernels.fallback import FastPathError

DEVICE = torch.device("cuda", 0)


class Cuda:
    """If CUDA rejects a capture, torch 2.11 skips its clean-up. One that `tidies`, as 2.14, does not."""

    def __init__(self, patch, tidies):
        self.tidies, self.rejects, self.capturing, self.generator_captures = tidies, False, False, False
        self.streams, self.routed, self.host_routed, self.released, self.reserved = [], set(), set(), [], []
        self.pools, self.stats = itertools.count(1), {"max_split_size": -1}
        for name, value in {
            "Stream": lambda device: object(),
            "CUDAGraph": lambda: type("Graph", (), {"replay": None, "capture_end": self.end}),
            "graph_pool_handle": lambda: (0, next(self.pools)),
            "is_current_stream_capturing": lambda: self.capturing,
            "memory_stats": lambda device: self.stats,
            "stream": self.stream,
            "graph": self.graph,
        }.items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_routing, raising=False)
        patch.setattr(
            torch._C, "_cuda_releasePool", lambda _, pool: self.released.append(pool), raising=False
        )
        patch.setattr(torch, "UntypedStorage", lambda size, device: self.reserved.append(size))
        patch.setattr(torch, "zeros", lambda *_, **__: None)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.streams = self.streams, [*self.streams, stream]
        try:
            yield
        finally:
            self.streams = before

    def begin(self, pool):
        assert pool not in self.host_routed and pool not in self.released
        self.pool, self.capturing, self.generator_captures = pool, True, True
        self.routed.add(pool), self.host_routed.add(pool)

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        self.streams = [*self.streams, stream]
        self.begin(pool)
        try:
            yield
        finally:
            self.end()
            self.streams = self.streams[:-1]

    def end(self):
        rejected, self.rejects, self.capturing = self.rejects, False, False
        if self.tidies or not rejected:
            self.routed.remove(self.pool), self.host_routed.remove(self.pool)
            self.generator_captures = False
        if rejected:
            raise RuntimeError("capturing stream has unjoined work")

    def end_routing(self, device, pool):
        if pool not in self.routed:
            raise RuntimeError("not currently recording to mempool_id")
        self.routed.remove(pool)

    def assert_at_rest(self):
        assert not (self.capturing or self.generator_captures or self.routed or self.streams)
        assert gc.isenabled()


@pytest.mark.parametrize("tidies", [False, True])
@pytest.mark.parametrize("rejects", [False, True])
@pytest.mark.parametrize("cause", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failed_capture_keeps_its_cause_and_leaves_nothing_open(cause, rejects, tidies, monkeypatch):
    cuda, graphs = Cuda(monkeypatch, tidies), CudaGraphs(DEVICE)
    cuda.rejects = rejects
    with pytest.raises(cause), graphs.recording():
        raise cause
    cuda.assert_at_rest()
    # PyTorch releases every other pool itself, and a second release would end the process.
    assert len(cuda.released) == (rejects and not tidies)
    graphs.record(lambda: None)
    cuda.assert_at_rest()


def test_ctrl_c_just_as_a_capture_begins_ends_it(monkeypatch):
    cuda = Cuda(monkeypatch, tidies=False)

    def interrupted(graph, pool, *_, **__):
        cuda.begin(pool)
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.cuda, "graph", interrupted)
    with pytest.raises(KeyboardInterrupt):
        CudaGraphs(DEVICE).record(lambda: None)
    cuda.assert_at_rest()


@pytest.mark.parametrize("largest_split, reserved", [(-1, [1000]), (128, [])])
def test_a_pool_starts_as_one_piece_if_that_can_be_split(largest_split, reserved, monkeypatch):
    cuda, graphs = Cuda(monkeypatch, tidies=True), CudaGraphs(DEVICE)
    cuda.stats["max_split_size"], graphs.expected_bytes = largest_split, 1000
    for _ in range(2):
        graphs.record(lambda: None)
    assert cuda.reserved == reserved


def test_the_peak_counts_new_memory_while_it_lives():
    given = torch.zeros(100)
    with PeakMemory() as memory:
        for _ in range(3):
            (given.add_(1).view(10, 10) * 2).T.add(1)
    assert memory.peak == 800


def test_passing_graphs_never_take_the_stream_of_lasting_ones(monkeypatch):
    pool = itertools.cycle(range(32))
    monkeypatch.setattr(module, "_owners", weakref.WeakValueDictionary())
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(pool))
    training = CudaGraphs(DEVICE)
    own = training._stream
    assert {CudaGraphs(DEVICE)._stream for _ in range(100)} == set(range(32)) - {own}
    others = [CudaGraphs(DEVICE) for _ in range(31)]
    assert all(graphs.has_stream() for graphs in others)
    with pytest.raises(FastPathError, match="too many other models"):
        capture(print, [], torch.nn.Identity(), CudaGraphs(DEVICE))
    # Now they are garbage, which only the collector can free.
    others.append(others)
    with module._without_collector():
        del others
        assert CudaGraphs(DEVICE).has_stream()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_only_the_steps_own_syncs_are_errors(device, monkeypatch):
    value = torch.ones(1, device=device, requires_grad=True)
    sync = value.item
    if device == "cpu":
        # Another warning that PyTorch raises from C++ stands in.
        sync = value.std
        monkeypatch.setattr(module, "_SYNC_WARNING", "degrees of freedom")
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    loss = value.sum()
    loss.register_hook(lambda _: (sync(), None)[1])
    with ThreadPoolExecutor(1) as other, CudaGraphs(DEVICE).forbidding_syncs():
        other.submit(sync).result()
        for own in (sync, sync, loss.backward):
            with pytest.raises(RuntimeError, match=module._SYNC_WARNING):
                own()
    with pytest.warns(UserWarning, match="freedom"):
        value.std()


@pytest.mark.gpu
def test_the_gpu_works_on_after_ctrl_c_between_a_fork_and_its_join():
    graphs, values, second = CudaGraphs(DEVICE), torch.zeros(4, device=DEVICE), torch.cuda.Stream(DEVICE)
    with pytest.raises(KeyboardInterrupt), graphs.recording():
        second.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(second):
            values.add_(1)
        raise KeyboardInterrupt
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(4, device=DEVICE).lt(1).all()
    graphs.record(lambda: values.add_(2))()
    assert values.eq(2).all()
