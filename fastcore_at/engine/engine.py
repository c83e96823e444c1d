"""The whole training step: batch, attack, loss, backward, update and metrics, as one replay."""

import contextlib
import functools
import gc
import time
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastcore_at.attacks import Noise
from fastcore_at.engine import capture
from fastcore_at.engine.averaging import next_blend
from fastcore_at.engine.bookmark import Bookmark
from fastcore_at.engine.host_state import describe
from fastcore_at.engine.metrics import Metrics, measure, outcome_of
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.engine.options import EngineOptions, Extent
from fastcore_at.engine.precision import DTYPES, LossScale, choose_precision, step_settings
from fastcore_at.engine.ranks import Ranks
from fastcore_at.engine.reduction import Reduction
from fastcore_at.engine.sharing import Sharing
from fastcore_at.engine.task import task_for
from fastcore_at.engine.update import Update
from fastcore_at.engine.weights import float_tensors, home_of
from fastcore_at.errors import InputError
from fastcore_at.kernels import make_key
from fastcore_at.loaders.training_feed import Drawn
from fastcore_at.methods import Batch, Clock, Method, Outcome, Review, State
from fastcore_at.methods.mixing import mixed
from fastcore_at.methods.state import tensors_of

MOST_GRAPHS = 12
_BOOKMARK = "bookmark."
_STREAMS_FOR_A_RANK = 2**14


class Feed(Protocol):
    """Where a step's batch comes from. Its tensors keep their addresses."""

    def draw(self, size: int, key: Tensor, advance: int | Tensor) -> Drawn: ...

    def mutated(self) -> list[Tensor]:
        """The tensors that `draw` changes."""


@dataclass
class _Program:
    run: capture.Action = lambda: None
    stepped: list[str] = field(default_factory=list)
    reduction: Reduction | None = None


class Engine:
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
        self.ranks = ranks = ranks or Ranks()
        self.model, self.method, self.options, self.extent = model, method, options, extent
        self.device, self.dtype = home_of(float_tensors(model).values())
        wide = self.dtype == torch.float64
        self.precision = "fp64" if wide else choose_precision(options.precision, self.device)
        self._loss_scale = LossScale(self.device) if self.precision == "fp16" else None
        compute = self.dtype if wide else DTYPES[self.precision]
        averages, perturbs = method.averaging != "none", method.weight_perturbation > 0
        self._update = Update(
            model, optimizer, averages, self._loss_scale, options.clip_norm, perturbs, ranks
        )
        self.network = ModelNetwork(
            model,
            compute,
            self._loss_scale,
            options.features,
            fuse=options.fuse,
            fp8=options.fp8,
            update=self._update,
        )
        self._bookmark = Bookmark(model, optimizer)
        self._classes: int | None = None
        self._graphs = capture.graphs_for(self.device) if options.capture and ranks.can_be_captured else None
        self._programs: dict[Hashable, _Program] = {}
        self._method_state: State | None = None
        self._sharing: Sharing | None = None
        self._waiting_state: dict[str, Tensor] = {}
        self.metrics = Metrics(self.device)
        self.key = make_key(seed, 0, self.device)
        self.average_updates = torch.zeros((), dtype=torch.int64, device=self.device)
        self.steps = 0
        self.start_up_seconds = 0.0
        """Spent on tuning, proofs and captures, which vary with the caches and are no part of a step."""
        self.clock_offset = 0
        """Added to the count of batches, where earlier epochs had another length than `extent` says."""

    def begin(self, x: Tensor, batch_size: int, pad: int = 0) -> None:
        """Create the method's state for images like `x`, unless it exists."""
        self.method.threat.check_size(x[0].numel())
        if self._method_state is not None:
            return
        self.ranks.follow_leader([self.key])
        features, samples = self.options.features, self.extent.samples
        task = task_for(self.model, self.method, x.to(self.dtype), self.key, features, batch_size, samples)
        self._classes = task.classes
        self._method_state = self.method.create_state(task := replace(task, pad=pad, whole=self.ranks))
        self._sharing = Sharing(self.ranks, task, self._method_state)
        if waiting := self._waiting_state:
            self._waiting_state = {}
            self.load_state_dict(self.state_dict() | waiting)
        self._follow_leader()

    def own_state(self) -> dict[str, Tensor]:
        """The part of `state_dict` that differs from rank to rank: a row for each place in its batch."""
        return {f"method.{name}": t for name, t in self._sharing.by_place.items()} if self._sharing else {}

    def _follow_leader(self) -> None:
        if self.ranks.joined:
            self._update.refresh()
            own = self.own_state()
            common = [tensor for name, tensor in self._counters().items() if name not in own]
            self.ranks.follow_leader([*self._update.mutated(), *self._buffers(), *common])

    def close(self) -> None:
        """Free the graphs. A later step captures anew. NCCL cannot shut down while one is alive."""
        self._programs.clear()
        self._graphs = self._graphs and capture.graphs_for(self.device)
        if self.ranks.joined and self._graphs:
            gc.collect()

    @property
    def method_state(self) -> State:
        return self._method_state or {}

    @property
    def captured(self) -> bool:
        """Whether the steps are graph replays."""
        return bool(self._programs and self._graphs)

    def prepare(self, feed: Feed, size: int) -> capture.Action:
        """Look at the model and optimiser as they are now. Calling the result makes one update."""
        batches = self.steps // self.method.updates_per_batch() + self.clock_offset
        name = self.method.program(Clock(batches, self.extent.batches_per_epoch, self.extent.epochs))
        return functools.partial(self._take_step, self._key_for(feed, size, name), feed, size, name)

    def _key_for(self, feed: Feed, size: int, name: str) -> tuple[object, ...]:
        """The ranks must find it new, or known, all at once."""
        return feed, size, name, self.method, self._update.refresh(), self._graphs and describe(self.model)

    def _take_step(self, key: Hashable, feed: Feed, size: int, name: str) -> None:
        if (program := self._programs.get(key)) is None:
            if len(self._programs) >= MOST_GRAPHS:
                self.close()
            program = self._build(feed, size, name)
            # A first call may set up caches inside the model.
            self._programs[self._key_for(feed, size, name)] = program
        program.run()
        self._update.finish(program.stepped)
        self.steps += 1

    def _build(self, feed: Feed, size: int, name: str) -> _Program:
        program = _Program(
            reduction=self._update.reduction(bool(self._graphs)) if self.ranks.joined else None
        )

        def eager() -> None:
            with step_settings():
                program.stepped = self._compute(self._draw(feed, size, name), program.reduction)

        program.run = eager
        if self._graphs is not None:
            state = [*self._update.mutated(), *self._counters().values(), *self._buffers(), *feed.mutated()]
            if self.device.type == "cuda":
                # Steps that are still queued are not start-up.
                torch.cuda.synchronize(self.device)
            began = time.perf_counter()
            with self._update.moving():
                program.run = capture.capture(
                    eager, state, self.model, self._graphs, self.network.loops, self.ranks
                )
            self.start_up_seconds += time.perf_counter() - began
            if program.run is eager:
                self._programs.clear()
                self._graphs = None
                program.reduction = program.reduction and self._update.reduction(repeats=False)
        return program

    def _buffers(self) -> list[Tensor]:
        """Those that do not lie in the flat weights, as the saved float ones do."""
        flat = {id(tensor) for tensor in float_tensors(self.model).values()}
        return [buffer for buffer in self.model.buffers() if id(buffer) not in flat]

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
        batch = Batch(x, y, noise, index, state, name, clock, crop, classes=self._classes, whole=self.ranks)
        return mixed(batch, self.method.mix, Noise(key, 2**29 + stream))

    def _compute(self, batch: Batch, reduction: Reduction | None) -> list[str]:
        versions = self._sharing.versions() if reduction and self._sharing else {}
        self._update.is_perturbed = False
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
        batches = (Batch(x, y, noise, state=state, classes=self._classes) for x, y in placed)

        def ask() -> dict[str, Any]:
            review = Review(state, self.metrics.read(), batches, self._bookmark.keep, self._bookmark.revert)
            with step_settings(), self.network.step():
                return self.method.close_epoch(self.network, review)

        log = self._bookmark.follow(self.ranks, ask)
        self._follow_leader()
        return log

    def _counters(self) -> dict[str, Tensor]:
        scale = (
            {"loss_scale": self._loss_scale.value, "calm_steps": self._loss_scale.calm}
            if self._loss_scale
            else {}
        )
        return {
            "key": self.key,
            "average_updates": self.average_updates,
            "metric_sums": self.metrics.sums,
            "metric_samples": self.metrics.samples,
            **scale,
            **{f"method.{name}": tensor for name, tensor in tensors_of(self.method_state).items()},
        }

    def state_dict(self) -> dict[str, Tensor]:
        """What lasts between steps, besides the model's and the optimiser's own state. Not copies."""
        average = self._update.average.views if self._update.average else {}
        return {
            **self._counters(),
            **self._waiting_state,
            **{_BOOKMARK + name: tensor for name, tensor in self._bookmark.tensors.items()},
            **{f"average.{name}": view for name, view in average.items()},
        }

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        marked = {
            key.removeprefix(_BOOKMARK): saved[key].clone() for key in saved if key.startswith(_BOOKMARK)
        }
        self._bookmark.tensors = marked
        if self._method_state is None:
            # The method's own part waits for the first batch, which gives it its shapes.
            self._waiting_state = {key: saved[key].clone() for key in saved if key.startswith("method.")}
            saved = {key: saved[key] for key in saved if key not in self._waiting_state}
        state = {key: tensor for key, tensor in self.state_dict().items() if key not in self._waiting_state}
        if differing := sorted(state.keys() ^ saved.keys()):
            raise InputError(f"The saved state is of another model, method or precision: see {differing[0]}.")
        for name, tensor in state.items():
            tensor.copy_(saved[name])
        self.steps = int(saved["key"][1])

    def averaged_tensors(self) -> list[Tensor]:
        return [self._update.average.values] if self._update.average else []

    def averaged_state_dict(self, part: nn.Module | None = None) -> dict[str, Tensor]:
        """A copy of the state dict of the model, or of `part` of it, with averaged weights and statistics."""
        self._update.refresh()
        if self._update.average is None:
            raise InputError("This step keeps no average. Set averaging to ema, se-ema or auto-ema.")
        views = self._update.average.views
        average = {id(tensor): views[name] for name, tensor in float_tensors(self.model).items()}
        state = (self.model if part is None else part).state_dict(keep_vars=True)
        return {key: average.get(id(tensor), tensor).detach().clone() for key, tensor in state.items()}
