"""The whole training step: batch, attack, loss, backward, update and metrics, as one replay."""

import contextlib
import functools
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastcore_at.attacks import Noise
from fastcore_at.engine.averaging import next_blend
from fastcore_at.engine.loops import Action
from fastcore_at.engine.metrics import measure, outcome_of
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.engine.options import EngineOptions, Extent
from fastcore_at.engine.precision import step_settings
from fastcore_at.engine.ranks import Ranks
from fastcore_at.engine.reduction import Reduction
from fastcore_at.engine.replays import Replays
from fastcore_at.engine.state import TrainingState
from fastcore_at.errors import InputError
from fastcore_at.loaders.training_feed import Drawn
from fastcore_at.methods import Batch, Clock, Method, Outcome, Review
from fastcore_at.methods.mixing import mixed

_STREAMS_FOR_A_RANK = 2**14


class Feed(Protocol):
    """Where a step's batch comes from. Its tensors keep their addresses."""

    def draw(self, size: int, key: Tensor, advance: int | Tensor) -> Drawn: ...

    def mutated(self) -> list[Tensor]:
        """The tensors that `draw` changes."""


@dataclass
class _Program:
    run: Action
    stepped: list[str]
    """The parameters that get a gradient."""


class Engine(TrainingState):
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        method: Method,
        options: EngineOptions,
        seed: int,
        extent: Extent,
        ranks: Ranks | None = None,
    ) -> None:
        super().__init__(model, optimizer, method, options, seed, extent, ranks or Ranks())
        self.network = ModelNetwork(
            model,
            self._pass_dtype,
            self._loss_scale,
            options.features,
            fuse=options.fuse,
            fp8=options.fp8,
            update=self._update,
        )
        self._replays = Replays[_Program](model, self.network.loops, self.device, options.capture, self.ranks)
        self.start_up_seconds = 0.0
        """Spent on tuning, proofs and captures, which vary with the caches and are no part of a step."""
        self.clock_offset = 0
        """Added to the count of batches, where earlier epochs had another length than `extent` says."""

    @property
    def captured(self) -> bool:
        """Whether the steps are graph replays."""
        return len(self._replays) > 0

    def close(self) -> None:
        """Free the graphs. A later step captures anew. NCCL cannot shut down while one is alive."""
        self._replays.clear()

    def prepare(self, feed: Feed, size: int) -> Action:
        """Look at the model and optimiser as they are now. Calling the result makes one update."""
        batches = self.steps // self.method.updates_per_batch() + self.clock_offset
        name = self.method.program(Clock(batches, self.extent.batches_per_epoch, self.extent.epochs))
        return functools.partial(self._take_step, self._key_for(feed, size, name), feed, size, name)

    def _key_for(self, feed: Feed, size: int, name: str) -> tuple[object, ...]:
        """All that a graph freezes. The ranks must find it new, or known, all at once."""
        return feed, size, name, self.method, self._update.refresh(), self._replays.frozen()

    def _take_step(self, key: Hashable, feed: Feed, size: int, name: str) -> None:
        program = self._replays.find(key) or self._captured(feed, size, name)
        program = program or self._uncaptured(feed, size, name, repeats=False)
        program.run()
        self._update.finish(program.stepped)
        self.steps += 1

    def _uncaptured(self, feed: Feed, size: int, name: str, repeats: bool) -> _Program:
        reduction, stepped = self._update.reduction(repeats) if self.ranks.joined else None, list[str]()

        def run() -> None:
            self._update.is_perturbed = False
            with step_settings(), self._update.unperturbed_on_failure():
                stepped[:] = self._compute(self._draw(feed, size, name), reduction)

        return _Program(run, stepped)

    def _captured(self, feed: Feed, size: int, name: str) -> _Program | None:
        if not self._replays.wants_more():
            return None
        if self.device.type == "cuda":
            # Steps that are still queued are not start-up.
            torch.cuda.synchronize(self.device)
        began, program = time.perf_counter(), self._uncaptured(feed, size, name, repeats=True)
        with self._update.moving():
            replay = self._replays.capture(program.run, [*self._mutated(), *feed.mutated()])
        self.start_up_seconds += time.perf_counter() - began
        if replay is None:
            return None
        # Under a new key, since a first call may set up caches inside the model.
        return self._replays.keep(self._key_for(feed, size, name), _Program(replay, program.stepped))

    def _draw(self, feed: Feed, size: int, name: str) -> Batch:
        key, advance, replays = self.key, 1, self.method.updates_per_batch()
        if replays > 1:
            # Every update on one batch sees the same augmentation.
            key = torch.stack((key[0], key[1] // replays))
            advance = (self.key[1] + 1) // replays - key[1]  # type: ignore[assignment]
        x, y, index, crop = feed.draw(size, key, advance)
        batches = key[1] + self.clock_offset if self.clock_offset else key[1]
        clock = Clock(batches, self.extent.batches_per_epoch, self.extent.epochs)
        stream = self.ranks.rank * _STREAMS_FOR_A_RANK
        noise, state = Noise(self.key, stream), self.method_state
        batch = Batch(x, y, noise, index, state, name, clock, crop, classes=self.classes, whole=self.ranks)
        return mixed(batch, self.method.mix, Noise(key, 2**29 + stream))

    def _compute(self, batch: Batch, reduction: Reduction | None) -> list[str]:
        versions = self._sharing.versions() if reduction and self._sharing else {}
        with self.network.step():
            outcome = outcome_of(self.method.loss(self.network, batch))
            if self.method.weight_perturbation and not self._update.is_perturbed:
                raise InputError("weight_perturbation needs a loss that ends with self.minimize(...).")
            gradients = self._backward(outcome, reduction)
        with torch.no_grad():
            if reduction is None:
                self._update.take(gradients)
            stepped = reduction.stepped if reduction else list(gradients)
            changed = self._sharing.share(versions, batch.index) if reduction and self._sharing else []
            gate = self._record(outcome, batch, changed)
            averages = self.method.averaging != "none"
            blend = next_blend(self.method, self.average_updates, gate, self.dtype) if averages else None
            self._update.apply(set(stepped), blend)
            self.key[1].add_(1)
        return stepped

    def _backward(self, outcome: Outcome, reduction: Reduction | None) -> dict[str, Tensor]:
        """The weights' gradients, unless `reduction` has taken them."""
        if not outcome.loss.requires_grad:
            raise InputError(
                "The loss does not depend on the weights. Compute it from network(x), undetached."
            )
        parameters, scale = self._update.trainable, self._loss_scale.value if self._loss_scale else None
        if reduction:
            # Weighted here, the ranks' gradients need only be added up.
            scale = (torch.ones_like(outcome.loss) if scale is None else scale) * self.ranks.share
        wanted = [*parameters.values(), *(outcome.input_gradient or ())[:1]]
        with reduction.collecting() if reduction else contextlib.nullcontext():
            found = torch.autograd.grad(outcome.loss, wanted, scale, allow_unused=True)
        if outcome.input_gradient:
            with torch.no_grad():
                outcome.input_gradient[1](found[-1] if scale is None else found[-1] / scale)
        return {name: value for name, value in zip(parameters, found, strict=False) if value is not None}

    def _record(self, outcome: Outcome, batch: Batch, changed: list[Tensor]) -> Tensor | None:
        """Add the whole batch to the metrics, and return Auto-EMA's gate. Averages `changed` on the way."""
        correct, values = measure(outcome, batch)
        if self.ranks.joined:
            held = torch.stack([value.detach().reshape(()) for value in values.values()]).double()
            self.ranks.average([held, *self._update.statistics(), *changed])
            values = dict(zip(values, held, strict=True))
        gate = None
        if self.method.averaging == "auto-ema":
            if outcome.reference_logits is None:
                raise InputError(
                    "auto-ema compares accuracy before and after the attack, which this method lacks."
                )
            # A sum of whole numbers is exact, so a tie at the gate falls as on one device.
            values["gate"] = gate = self.method.gate(*self.ranks.sum(correct))
        self.metrics.record(values, round(len(batch.y) / self.ranks.share))
        return gate

    def review(self, held_out: Iterable[tuple[Tensor, Tensor]] = ()) -> dict[str, Any]:
        """Show the method the epoch that has ended, and `held_out` if it looks. Returns its log.

        Only rank 0 asks the method, and the others do as it did. That also ends any drift between them,
        as when one runs a reference in place of a kernel.
        """
        noise, state = Noise(self.key, first_stream=2**28), self.method_state
        # Every model takes contiguous images.
        placed = ((x.to(self.device, self.dtype).contiguous(), y.to(self.device).long()) for x, y in held_out)
        batches = (Batch(x, y, noise, state=state, classes=self.classes) for x, y in placed)

        def ask() -> dict[str, Any]:
            review = Review(state, self.metrics.read(), batches, self._bookmark.keep, self._bookmark.revert)
            with step_settings(), self.network.step():
                return self.method.close_epoch(self.network, review)

        log = self._bookmark.follow(self.ranks, ask)
        self._follow_leader()
        return log
