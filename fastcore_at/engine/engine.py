"""The whole training step: batch, attack, loss, backward, update and metrics, as one replay."""

import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fastcore_at.attacks import Noise
from fastcore_at.engine import capture
from fastcore_at.engine.averaging import next_blend
from fastcore_at.engine.bookmark import Bookmark
from fastcore_at.engine.host_state import describe
from fastcore_at.engine.metrics import Metrics
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.engine.options import EngineOptions, Extent
from fastcore_at.engine.precision import DTYPES, LossScale, choose_precision
from fastcore_at.engine.update import Update
from fastcore_at.engine.weights import float_tensors, home_of
from fastcore_at.errors import InputError
from fastcore_at.kernels import make_key
from fastcore_at.kernels.proof import cudnn_switch, without_autocast
from fastcore_at.loaders.resident import Drawn
from fastcore_at.methods import Batch, Clock, Method, Outcome, Review, State, Task
from fastcore_at.methods.mixing import mixed
from fastcore_at.methods.state import tensors_of

_MOST_GRAPHS = 12
_BOOKMARK = "bookmark."


class Feed(Protocol):
    """Where a step's batch comes from. Its tensors keep their addresses."""

    def draw(self, size: int, key: Tensor, advance: int | Tensor) -> Drawn: ...

    def mutated(self) -> list[Tensor]:
        """The tensors that `draw` changes."""


@dataclass
class _Program:
    run: capture.Action = lambda: None
    stepped: list[str] = field(default_factory=list)


class Engine:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        method: Method,
        options: EngineOptions,
        seed: int,
        extent: Extent,
    ) -> None:
        if isinstance(model, DataParallel | DistributedDataParallel):
            raise InputError(f"{type(model).__name__} is not supported yet. Pass the plain module.")
        self.model, self.method, self.options, self.extent = model, method, options, extent
        self.device, self.dtype = home_of(float_tensors(model).values())
        wide = self.dtype == torch.float64
        self.precision = "fp64" if wide else choose_precision(options.precision, self.device)
        self._loss_scale = LossScale(self.device) if self.precision == "fp16" else None
        compute = self.dtype if wide else DTYPES[self.precision]
        averages, perturbs = method.averaging != "none", method.weight_perturbation > 0
        self._update = Update(model, optimizer, averages, self._loss_scale, options.clip_norm, perturbs)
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
        self._graphs = capture.graphs_for(self.device) if options.capture else None
        self._programs: dict[Hashable, _Program] = {}
        self._method_state: State | None = None
        self._waiting_state: dict[str, Tensor] = {}
        self.metrics = Metrics(self.device)
        self.key = make_key(seed, 0, self.device)
        self.average_updates = torch.zeros((), dtype=torch.int64, device=self.device)
        self.steps = 0

    def begin(self, x: Tensor, batch_size: int, pad: int = 0) -> None:
        """Create the method's state for images like `x`, unless it exists."""
        shape = tuple(x.shape[1:])
        self.method.threat.check_size(x[0].numel())
        if self._method_state is not None:
            return
        output = ModelNetwork(self.model, self.dtype, None, self.options.features, fuse=False).constant(
            x[:2], mode="eval"
        )
        classes, width = output.logits.shape[1], output.features.shape[1] if output.has_features else None
        self.method.confidence(classes)
        self._classes = classes
        # Step -1 is one that no run reaches.
        noise = Noise(self.key.clone().index_fill_(0, self.key.new_ones(1), -1))
        task = Task(shape, classes, batch_size, noise, self.dtype, width, self.extent.samples, pad)
        self._method_state = self.method.create_state(task)
        if waiting := self._waiting_state:
            self._waiting_state = {}
            self.load_state_dict(self.state_dict() | waiting)

    @property
    def method_state(self) -> State:
        return self._method_state or {}

    @property
    def captured(self) -> bool:
        """Whether the steps are graph replays."""
        return bool(self._programs and self._graphs)

    def prepare(self, feed: Feed, size: int) -> capture.Action:
        """Look at the model and optimiser as they are now. Calling the result makes one update."""
        batches = self.steps // self.method.updates_per_batch()
        name = self.method.program(Clock(batches, self.extent.batches_per_epoch, self.extent.epochs))
        return functools.partial(self._take_step, self._key_for(feed, size, name), feed, size, name)

    def _key_for(self, feed: Feed, size: int, name: str) -> tuple[object, ...]:
        return feed, size, name, self.method, self._update.refresh(), self._graphs and describe(self.model)

    def _take_step(self, key: Hashable, feed: Feed, size: int, name: str) -> None:
        if (program := self._programs.get(key)) is None:
            if len(self._programs) >= _MOST_GRAPHS:
                self._programs.clear()
                self._graphs = self._graphs and capture.graphs_for(self.device)
            program = self._build(feed, size, name)
            # A first call may set up caches inside the model.
            self._programs[self._key_for(feed, size, name)] = program
        program.run()
        self._update.finish(program.stepped)
        self.steps += 1

    def _build(self, feed: Feed, size: int, name: str) -> _Program:
        program = _Program()

        def eager() -> None:
            with _step_settings():
                program.stepped = self._compute(feed, size, name)

        program.run = eager
        if self._graphs is not None:
            # Float buffers that are saved with the model lie in the flat weights.
            flat = {id(tensor) for tensor in float_tensors(self.model).values()}
            buffers = [buffer for buffer in self.model.buffers() if id(buffer) not in flat]
            state = [*self._update.mutated(), *self._counters().values(), *buffers, *feed.mutated()]
            with self._update.moving():
                program.run = capture.capture(eager, state, self.model, self._graphs, self.network.loops)
            if program.run is eager:
                self._programs.clear()
                self._graphs = None
        return program

    def _draw(self, feed: Feed, size: int, name: str) -> Batch:
        key, advance, replays = self.key, 1, self.method.updates_per_batch()
        if replays > 1:
            # Every update on one batch sees the same augmentation.
            key = torch.stack((key[0], key[1] // replays))
            advance = (self.key[1] + 1) // replays - key[1]  # type: ignore[assignment]
        x, y, index, crop = feed.draw(size, key, advance)
        clock = Clock(key[1], self.extent.batches_per_epoch, self.extent.epochs)
        batch = Batch(
            x, y, Noise(self.key), index, self.method_state, name, clock, crop, classes=self._classes
        )
        return mixed(batch, self.method.mix, Noise(key, first_stream=2**29))

    def _compute(self, feed: Feed, size: int, name: str) -> list[str]:
        batch, parameters = self._draw(feed, size, name), self._update.trainable
        scale = self._loss_scale.value if self._loss_scale else None
        self._update.is_perturbed = False
        with self.network.step():
            outcome = self.method.loss(self.network, batch)
            if not isinstance(outcome, Outcome):
                raise InputError(f"A method's loss must return an Outcome, not {type(outcome).__name__}.")
            if self.method.weight_perturbation and not self._update.is_perturbed:
                raise InputError("weight_perturbation needs a loss that ends with self.minimize(...).")
            wanted = [*parameters.values(), *(outcome.input_gradient or ())[:1]]
            found = torch.autograd.grad(outcome.loss, wanted, scale, allow_unused=True)
        gradients = {name: value for name, value in zip(parameters, found, strict=False) if value is not None}
        with torch.no_grad():
            if outcome.input_gradient:
                outcome.input_gradient[1](found[-1] if scale is None else found[-1] / scale)
            gate = self._record(outcome, batch)
            averages = self.method.averaging != "none"
            blend = next_blend(self.method, self.average_updates, gate, self.dtype) if averages else None
            self._update.apply(gradients, blend)
            self.key[1].add_(1)
        return list(gradients)

    def _record(self, outcome: Outcome, batch: Batch) -> Tensor | None:
        """Add the step to the metrics, and return Auto-EMA's gate."""
        named = (("accuracy", outcome.logits), ("reference_accuracy", outcome.reference_logits))
        logits = {name: values for name, values in named if values is not None}
        correct = batch.count_correct(torch.stack(list(logits.values())))
        accuracies = dict(zip(logits, correct * (100 / len(batch.y)), strict=True))
        values = {"loss": outcome.loss, **accuracies, **outcome.metrics}
        gate = None
        if self.method.averaging == "auto-ema":
            if outcome.reference_logits is None:
                raise InputError(
                    "auto-ema compares accuracy before and after the attack, which this method lacks."
                )
            values["gate"] = gate = self.method.gate(*correct)
        self.metrics.record(values, len(batch.y))
        return gate

    def review(self, held_out: Iterable[tuple[Tensor, Tensor]] = ()) -> dict[str, Any]:
        """Show the method the epoch that has ended, and `held_out` if it looks. Returns its log."""
        noise, state = Noise(self.key, first_stream=2**28), self.method_state
        # Every model takes contiguous images.
        placed = ((x.to(self.device, self.dtype).contiguous(), y.to(self.device).long()) for x, y in held_out)
        batches = (Batch(x, y, noise, state=state, classes=self._classes) for x, y in placed)
        review = Review(state, self.metrics.read(), batches, self._bookmark.keep, self._bookmark.revert)
        with _step_settings(), self.network.step():
            return self.method.close_epoch(self.network, review)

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


@contextlib.contextmanager
def _step_settings() -> Iterator[None]:
    """The same step in any grad mode or autocast of the caller's, on tuned, repeatable cuDNN kernels."""
    with (
        cudnn_switch("benchmark", True),
        cudnn_switch("deterministic", True),
        torch.enable_grad(),
        without_autocast(),
    ):
        yield
