"""The whole training step: batch, attack, loss, backward, update and metrics, as one replay."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fastcore_at.attacks import Noise
from fastcore_at.engine import capture
from fastcore_at.engine.averaging import next_blend
from fastcore_at.engine.metrics import Metrics
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.engine.precision import DTYPES, LossScale, choose_precision
from fastcore_at.engine.update import Update
from fastcore_at.engine.weights import float_tensors, home_of
from fastcore_at.errors import InputError
from fastcore_at.kernels import make_key
from fastcore_at.methods import Batch, Method, Outcome, Task
from fastcore_at.options import NonNegative

_MOST_GRAPHS = 8


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    clip_norm: NonNegative = 0.0
    features: str = ""
    fuse: bool = True
    fp8: bool = False
    capture: bool = True


class Feed(Protocol):
    """Where a step's batch comes from. Its tensors keep their addresses."""

    def draw(self, size: int, key: Tensor, stream: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Images, labels and, where known, the samples' indices."""

    def mutated(self) -> list[Tensor]:
        """The tensors that `draw` changes."""


@dataclass
class _Program:
    run: capture.Action = lambda: None
    captured: bool = False
    stepped: list[str] = field(default_factory=list)


class Engine:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        method: Method,
        options: EngineOptions,
        seed: int,
    ) -> None:
        if isinstance(model, DataParallel | DistributedDataParallel):
            raise InputError(f"{type(model).__name__} is not supported yet. Pass the plain module.")
        self.model, self.method, self.options = model, method, options
        self.device, self.dtype = home_of(float_tensors(model).values())
        wide = self.dtype == torch.float64
        self.precision = "fp64" if wide else choose_precision(options.precision, self.device)
        self._loss_scale = LossScale(self.device) if self.precision == "fp16" else None
        compute = self.dtype if wide else DTYPES[self.precision]
        self.network = ModelNetwork(
            model, compute, self._loss_scale, options.features, fuse=options.fuse, fp8=options.fp8
        )
        self._update = Update(
            model, optimizer, method.averaging != "none", self._loss_scale, options.clip_norm
        )
        self._graphs = capture.graphs_for(self.device) if options.capture else None
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._method_state: dict[str, Tensor] | None = None
        self.metrics = Metrics(self.device)
        self.key = make_key(seed, 0, self.device)
        self.average_updates = torch.zeros((), dtype=torch.int64, device=self.device)
        self.steps = 0

    def begin(self, shape: tuple[int, ...], samples: int | None = None) -> None:
        """Create the method's state for images of this shape, unless it exists."""
        self.method.threat.check_size(torch.Size(shape).numel())
        if self._method_state is None:
            self._method_state = self.method.create_state(Task(samples, shape, self.device, self.dtype))

    @property
    def captured(self) -> bool:
        """Whether the steps so far are graph replays."""
        return bool(self._programs) and all(program.captured for program in self._programs.values())

    def prepare(self, feed: Feed, size: int) -> capture.Action:
        """Look at the model and optimiser as they are now. Calling the result takes the step."""
        name = self.method.program(self.steps)
        key = (feed, size, name, self.method, self._update.refresh(), self._graphs and _describe(self.model))
        return functools.partial(self._take_step, key, feed, size, name)

    def _take_step(self, key: tuple[object, ...], feed: Feed, size: int, name: str) -> None:
        program = self._programs.get(key) or self._build(feed, size, name)
        self._programs[key] = program
        self._programs.move_to_end(key)
        if len(self._programs) > _MOST_GRAPHS:
            self._programs.popitem(last=False)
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
            program.run = capture.capture(eager, state, self._graphs)
            program.captured = program.run is not eager
        return program

    def _compute(self, feed: Feed, size: int, name: str) -> list[str]:
        noise = Noise(self.key)
        x, y, index = feed.draw(size, self.key, noise.next_stream())
        parameters = self._update.trainable
        with self.network.step():
            outcome = self.method.loss(
                self.network, Batch(x, y, noise, index, self._method_state or {}, name)
            )
            scale = self._loss_scale.value if self._loss_scale else None
            found = torch.autograd.grad(outcome.loss, list(parameters.values()), scale, allow_unused=True)
        gradients = {
            name: gradient for name, gradient in zip(parameters, found, strict=True) if gradient is not None
        }
        with torch.no_grad():
            gate = self._record(outcome, y)
            averages = self.method.averaging != "none"
            blend = next_blend(self.method, self.average_updates, gate, self.dtype) if averages else None
            self._update.apply(gradients, blend)
            self.key[1].add_(1)
        return list(gradients)

    def _record(self, outcome: Outcome, y: Tensor) -> Tensor | None:
        """Add the step to the metrics, and return Auto-EMA's gate."""
        logits = {"accuracy": outcome.logits, "reference_accuracy": outcome.reference_logits}
        logits = {name: values for name, values in logits.items() if values is not None}
        correct = (torch.stack(list(logits.values())).argmax(2) == y).sum(1, dtype=torch.float64)  # type: ignore[arg-type]
        values = {
            "loss": outcome.loss,
            **dict(zip(logits, correct * (100 / len(y)), strict=True)),
            **outcome.metrics,
        }
        gate = None
        if self.method.averaging == "auto-ema":
            if outcome.reference_logits is None:
                raise InputError("auto-ema needs a method whose Outcome has reference_logits.")
            values["gate"] = gate = self.method.gate(*correct)
        self.metrics.record(values, len(y))
        return gate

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
            **{f"method.{name}": tensor for name, tensor in (self._method_state or {}).items()},
        }

    def state_dict(self) -> dict[str, Tensor]:
        """What lasts between steps, besides the model's and the optimiser's own state. Not copies."""
        average = self._update.average.views if self._update.average else {}
        return {**self._counters(), **{f"average.{name}": view for name, view in average.items()}}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        of_method = {key.removeprefix("method."): saved[key] for key in saved if key.startswith("method.")}
        if self._method_state is None and of_method:
            self._method_state = {
                name: tensor.to(self.device, copy=True) for name, tensor in of_method.items()
            }
        state = self.state_dict()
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
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark = cudnn.deterministic = True
    try:
        with torch.enable_grad(), torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


def _describe(model: nn.Module) -> Hashable:
    """All of a model that a capture freezes: its layers, their modes, settings and hooks, and addresses."""
    described: list[Hashable] = []
    for module in model.modules():
        described += id(module), *module._forward_hooks, *module._forward_pre_hooks, *module._backward_hooks
        for value in (*vars(module).values(), *module._buffers.values()):
            if isinstance(value, int | float | str):
                described.append(value)
            elif isinstance(value, Tensor):
                described.append(value.data_ptr())
    return tuple(described)
