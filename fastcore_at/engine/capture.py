"""Captures a step as a CUDA graph, and proves the graph before it is used."""

import contextlib
import functools
import gc
import traceback
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fastcore_at.engine.host_state import RepeatCheck
from fastcore_at.engine.loops import Action, Loops
from fastcore_at.engine.ranks import ALONE, Ranks
from fastcore_at.kernels.fallback import FastPathError, abandon

# A second step shows any host value that the capture froze.
_PROOF_STEPS = 2
# PyTorch hands out this many streams in turn, and then the same ones again.
_POOLED_STREAMS = 32

_owners: weakref.WeakValueDictionary[torch.cuda.Stream, "CudaGraphs"] = weakref.WeakValueDictionary()


class CudaGraphs:
    """Records graphs on one side stream. They share a memory pool, so they must keep no outputs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # All live as long as any does: destroying one frees the cuBLAS workspace of their stream.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """One that no other live graphs are on, or the first to go would free the others' workspace."""
        for _ in range(_POOLED_STREAMS):
            if _owners.setdefault(stream := torch.cuda.Stream(self._device), self) is self:
                break
        return stream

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
        """A sync inside a real capture can leave CUDA's generator unusable, so look for one first."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Action]:
        """Captures the block. What it yields replays it afterwards."""
        pool = self._graphs[0].pool() if self._graphs else None
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # The collector could destroy some other graph, which would invalidate this capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            # thread_local: a data loader's threads may call CUDA meanwhile.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                yield graph.replay
        finally:
            if collecting:
                gc.enable()

    def record(self, action: Action) -> Action:
        with self.recording() as replay:
            action()
        return replay


def graphs_for(device: torch.device) -> CudaGraphs | None:
    return CudaGraphs(device) if device.type == "cuda" else None


def generator_states(device: torch.device) -> dict[str, Tensor]:
    """PyTorch's own generators, which dropout draws from."""
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **on_gpu}


def restore_generators(states: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


def capture(
    action: Action,
    state: Sequence[Tensor],
    model: nn.Module,
    graphs: CudaGraphs,
    loops: Loops | None = None,
    ranks: Ranks = ALONE,
    *,
    trains: bool = True,
) -> Action:
    """A replay of `action`, or else `action` itself. `state`, all that it changes, is left as it was.

    `loops` runs those loops of `action` whose lengths are on the device. All `ranks` come to one result.
    Without `trains`, `action` takes no gradient in the model's weights.
    """
    device = state[0].device
    if trains:
        _forget_streams(model)
    start, generators = [tensor.clone() for tensor in state], generator_states(device)

    def trial(run: Action, steps: int = _PROOF_STEPS) -> list[Tensor]:
        try:
            with loops.surveying() if loops else contextlib.nullcontext():
                for _ in range(steps):
                    run()
            return [tensor.clone() for tensor in state]
        finally:
            torch._foreach_copy_(list(state), start)
            restore_generators(generators, device)

    def without_syncs() -> None:
        with graphs.forbidding_syncs():
            action()

    # The first run tunes and proves the kernels. An error here is the step's own.
    with graphs.warming():
        trial(action, steps=1)
    try:
        with graphs.warming():
            # These checks stop in mid-step, where another rank would be left waiting.
            with _failing_together(ranks), ranks.apart():
                expected = trial(without_syncs)
                spread = _disagreement(trial(RepeatCheck(action, model, device)), expected, start)
            expected = trial(action) if ranks.joined else expected
            ranks.prepare_capture(device)
            with _failing_together(ranks):
                replay = loops.record(action, graphs) if loops else graphs.record(action)
            trial(action, steps=0)
            error = _disagreement(trial(replay), expected, start)
        with _failing_together(ranks):
            # Layers that add with atomics do not even repeat themselves.
            if not error <= 4 * max(ranks.each(spread)) + 1e-3:
                raise FastPathError(f"a replay differs from the uncaptured step by {error:.1%} of its update")
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as cause:
        abandon("a CUDA graph", cause if isinstance(cause, FastPathError) else _located(cause))
        return action
    return replay


@contextlib.contextmanager
def _failing_together(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except RuntimeError as cause:
        ranks.each(str(cause))
        raise
    for rank, message in enumerate(ranks.each(None)):
        if message is not None:
            raise FastPathError(f"on rank {rank}: {message}")


def _forget_streams(model: nn.Module) -> None:
    """A loss that the user still holds ties each weight's gradient to its stream, which breaks a capture."""
    for parameter in model.parameters():
        # A change of type is the one thing that makes autograd drop that tie.
        values, parameter.data = parameter.data, parameter.data.new_empty(0, dtype=torch.float16)
        parameter.data = values


def _disagreement(found: Sequence[Tensor], expected: Sequence[Tensor], start: Sequence[Tensor]) -> float:
    """The largest error in any tensor, as a share of how far that tensor moved."""

    def distance(first: Tensor, second: Tensor) -> float:
        if not first.is_floating_point():
            first, second = first.double(), second.double()
        return float(torch.dist(first.nan_to_num(-1, 1, -1), second.nan_to_num(-1, 1, -1)))

    return max(
        distance(a, b) / max(distance(b, c), 1e-30) for a, b, c in zip(found, expected, start, strict=True)
    )


def _located(cause: Exception) -> RuntimeError:
    """Name the innermost line outside PyTorch, which is the one to change."""
    frames = [
        frame for frame in traceback.extract_tb(cause.__traceback__) if frame.name != "__torch_dispatch__"
    ]
    frame = next(f for f in reversed(frames) if Path(torch.__file__).parent not in Path(f.filename).parents)
    located = RuntimeError(f"{Path(frame.filename).name}, line {frame.lineno} ({frame.line}): {cause}")
    located.__cause__ = cause
    return located
