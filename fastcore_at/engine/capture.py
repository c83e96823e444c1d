"""Captures a step as a CUDA graph, and proves the graph before it is used."""

import contextlib
import functools
import gc
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fastcore_at.engine.graphs import CudaGraphs
from fastcore_at.engine.host_random import watch_draws
from fastcore_at.engine.host_state import RepeatCheck
from fastcore_at.engine.loops import Action, Loops
from fastcore_at.engine.ranks import ALONE, Ranks
from fastcore_at.engine.trials import PeakMemory, Trials
from fastcore_at.kernels.fallback import FastPathError, abandon

PATH = "a CUDA graph"

# A second step shows any host value that the capture froze.
_PROOF_STEPS = 2
# As shares of the update. NCCL may add in another order at each call, and 16-bit passes magnify that.
_TOLERANCE, _TOLERANCE_WITH_SUMS = 1e-3, 0.1
# The functions that stand between a sync and its error.
_CHECKS = ("__torch_dispatch__", "_showwarnmsg", "on_warning")


def graphs_for(device: torch.device) -> CudaGraphs | None:
    return CudaGraphs(device) if device.type == "cuda" else None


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
    An error in the first, uncaptured run is raised, lack of memory too. A later one costs only the graph.
    """
    if not all(ranks.each(graphs.has_stream())):
        abandon(PATH, FastPathError("too many other models and steps hold graphs. Free some."))
        return action
    if trains:
        _forget_streams(model)
    is_first = not graphs.recorded
    with graphs.warming():
        proof = _Proof(action, state, model, graphs, loops, ranks)
        try:
            return proof.replay()
        except FastPathError as cause:
            abandon(PATH, cause)
    if is_first:
        graphs.clear()
    # The traceback may hold a whole pass.
    gc.collect()
    return action


class _Proof:
    """All that can stop in mid-step runs with the ranks apart, or another would be left waiting."""

    def __init__(
        self,
        action: Action,
        state: Sequence[Tensor],
        model: nn.Module,
        graphs: CudaGraphs,
        loops: Loops | None,
        ranks: Ranks,
    ) -> None:
        self._action, self._model, self._graphs, self._ranks = action, model, graphs, ranks
        self._record = functools.partial(loops.record, graphs=graphs) if loops else graphs.record
        self._device = state[0].device
        with ranks.failing_together():
            self._trials = Trials(state, self._device, loops)
        _, self._draws = watch_draws(self._warm_up, of_torch=self._device.type != "cpu", ranks=ranks)

    def _warm_up(self) -> None:
        """Tunes and proves the kernels."""
        with self._ranks.failing_together(), self._ranks.apart():
            self._trials.undone(self._action)

    def replay(self) -> Action:
        """Raises FastPathError, on all ranks, if there can be none."""
        if self._draws:
            raise FastPathError("the step draws from the host's random numbers. Draw on the device.")
        self._ranks.prepare_capture(self._device)
        with self._judging(), self._ranks.apart():
            expected = self._trials.outcome(self._without_syncs, _PROOF_STEPS)
            # Layers that add with atomics do not even repeat themselves.
            leeway = 4 * self._trials.error(self._repeat_check(), _PROOF_STEPS, expected)
            replay = self._recorded()
            _require(self._trials.error(replay, _PROOF_STEPS, expected), leeway + _TOLERANCE)
        del expected
        return self._with_sums(leeway) if self._ranks.joined else replay

    def _with_sums(self, leeway: float) -> Action:
        """The same step, with its calls to the other ranks. Only those remain to be proved."""
        expected = self._trials.outcome(self._action, 1)
        self._ranks.prepare_capture(self._device)
        with self._judging():
            replay = self._recorded()
        error = self._trials.error(replay, 1, expected)
        with self._judging():
            _require(error, leeway + _TOLERANCE_WITH_SUMS)
        return replay

    def _without_syncs(self) -> None:
        with self._graphs.forbidding_syncs():
            self._action()

    def _repeat_check(self) -> Action:
        def measured() -> None:
            with PeakMemory() as memory:
                self._action()
            self._graphs.expected_bytes = memory.peak

        return RepeatCheck(measured, self._model, self._device)

    def _recorded(self) -> Action:
        return self._trials.undone(lambda: self._record(self._action))

    @contextlib.contextmanager
    def _judging(self) -> Iterator[None]:
        try:
            with self._ranks.failing_together():
                yield
        except FastPathError:
            raise
        except torch.OutOfMemoryError as cause:
            raise FastPathError("the device has too little memory for it") from cause
        except RuntimeError as cause:
            raise FastPathError(f"{_line_of(cause)}: {cause}") from cause


def _require(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise FastPathError(f"a replay differs from the uncaptured step by {error:.1%} of its update")


def _forget_streams(model: nn.Module) -> None:
    """A loss that the user still holds ties each weight's gradient to its stream, which breaks a capture."""
    for parameter in model.parameters():
        values = parameter.data
        try:
            # A change of type is the one thing that makes autograd drop that tie.
            parameter.data = values.new_empty(0, dtype=torch.float16)
        finally:
            parameter.data = values


def _line_of(cause: Exception) -> str:
    """The innermost line outside PyTorch and the checks, which is the one to change."""
    frame = next(
        frame
        for frame in reversed(traceback.extract_tb(cause.__traceback__))
        if frame.name not in _CHECKS and not Path(frame.filename).is_relative_to(Path(torch.__file__).parent)
    )
    return f"{Path(frame.filename).name}, line {frame.lineno} ({frame.line})"
