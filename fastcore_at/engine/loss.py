"""A method as a loss function, for a loop that does its own backward pass and update."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fastcore_at.attacks import Noise
from fastcore_at.engine.inputs import check_index, check_types, check_values, form_of, unwrapped
from fastcore_at.engine.layout import fastest_layout
from fastcore_at.engine.method_state import MethodState
from fastcore_at.engine.metrics import measure, outcome_of
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.engine.options import EngineOptions, Extent, read_options
from fastcore_at.engine.precision import step_precision, step_settings
from fastcore_at.engine.replayed_attack import Replay, has_separate_attack, replay_attack
from fastcore_at.engine.replays import Replays
from fastcore_at.engine.task import task_for
from fastcore_at.engine.weights import float_tensors, home_of
from fastcore_at.errors import InputError
from fastcore_at.kernels import make_key
from fastcore_at.methods import Batch, Clock, Method, Outcome
from fastcore_at.methods.mixing import mixed

logger = logging.getLogger("fastcore_at")


class Loss:
    """`loss_fn(x, y)` attacks, and returns the loss with its graph. Made by `make_loss`."""

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        options: EngineOptions,
        seed: int,
        extent: Extent,
        checks: bool,
    ) -> None:
        self._given, self._model, self.method = model, unwrapped(model), method
        self._options, self._seed, self._extent, self._checks = options, seed, extent, checks
        self._home: tuple[torch.device, torch.dtype] | None = None
        self._state = MethodState()
        self._calls = 0
        self.metrics: dict[str, Tensor] = {}
        """Of the last call, as those of `make_step`."""

    def __getstate__(self) -> dict[str, Any]:
        """Frameworks copy and pickle the module that holds this. A copy sets itself up when called."""
        made = ("_network", "_replays", "_forms")
        fresh = {"_home": None, "_state": MethodState(self._state.tensors())}
        return {name: value for name, value in vars(self).items() if name not in made} | fresh

    @property
    def captured(self) -> bool:
        """Whether the attack is a graph replay."""
        return self._home is not None and len(self._replays) > 0

    def __call__(self, x: Tensor, y: Tensor, index: Tensor | None = None) -> Tensor:
        """`index` gives each sample's place in the training set, for methods that keep state for each."""
        check_types(x, y)
        differentiates = torch.is_grad_enabled()
        with torch.inference_mode(False), step_settings():
            batch = self._batch(x, y, index)
            compute = functools.partial(self._loss, batch)
            if differentiates and isinstance(self._given, DistributedDataParallel):
                return _through(self._given, compute, batch.x)
            return compute() if differentiates else compute().detach()

    def _move_in(self, device: torch.device, dtype: torch.dtype) -> None:
        """Not before the first call, since frameworks move a model after they have built it."""
        options = self._options
        _, compute = step_precision(options.precision, device, dtype)
        self._network = ModelNetwork(
            self._model, compute, None, options.features, fuse=options.fuse, fp8=options.fp8
        )
        captures = options.capture and has_separate_attack(self.method)
        self._replays = Replays[Replay](self._model, self._network.loops, device, captures)
        self._forms: dict[Hashable, tuple[torch.memory_format, int]] = {}
        self._state, self._home = MethodState(self._state.tensors()), (device, dtype)

    def _batch(self, x: Tensor, y: Tensor, index: Tensor | None) -> Batch:
        device, dtype = home = home_of(float_tensors(self._model).values())
        if home != self._home:
            self._move_in(device, dtype)
        # Processes that were seeded alike must still draw different noise.
        rank, world = _place_in_job()
        # Filled, since a copy from the host would wait for the device.
        key = torch.empty(2, dtype=torch.int64, device=device)
        key[0].fill_((self._seed + (rank << 24)) % 2**63)
        key[1].fill_(self._calls)
        if (form := form_of(self._model, x)) not in self._forms:
            self._forms[form] = self._begin(x[:2].detach().to(device, dtype), key, len(x), world)
        layout, classes = self._forms[form]
        if self._checks:
            check_values(x, y, classes)
            check_index(index, len(x), self._extent.samples)
        # Copies, since a loader may refill its tensors before the backward pass.
        x = torch.empty(x.shape, dtype=dtype, device=device, memory_format=layout).copy_(x.detach())
        y, index = y.to(device, torch.int64, copy=True), None if index is None else index.to(device).long()
        lengths = self._extent.batches_per_epoch, self._extent.epochs
        program, clock = self.method.program(Clock(self._calls, *lengths)), Clock(key[1], *lengths)
        batch = Batch(x, y, Noise(key), index, self._state.values or {}, program, clock, classes=classes)
        return mixed(batch, self.method.mix, Noise(key, 2**29))

    def _begin(self, sample: Tensor, key: Tensor, size: int, world: int) -> tuple[torch.memory_format, int]:
        """The layout and the classes for such images. Creates the method's state, unless it exists."""
        features, samples = self._options.features, self._extent.samples
        task = task_for(self._model, self.method, sample, key, features, size, samples)
        if self._state.values is None:
            self._extent = self._extent.with_batches_of(size * world)
            if (state := self.method.create_state(task)) and world > 1:
                raise InputError("This method keeps state, which only make_step can share between ranks.")
            self._state.adopt(state)
        return fastest_layout(self._model, sample), task.classes

    def _loss(self, batch: Batch) -> Tensor:
        replay = self._replay_for(batch)
        attack, noise = replay(batch) if replay else (None, batch.noise)
        with self._network.step():
            if replay:
                fit: Callable[..., Outcome] = self.method.fit  # type: ignore[attr-defined]
                outcome = outcome_of(fit(self._network, dataclasses.replace(batch, noise=noise), attack))
            else:
                outcome = outcome_of(self.method.loss(self._network, batch))
        if outcome.input_gradient:
            raise InputError(_needs_step("takes its attack from the weights' backward pass"))
        with torch.no_grad():
            self.metrics = {
                name: value.detach().clone() for name, value in measure(outcome, batch)[1].items()
            }
        self._calls += 1
        return outcome.loss

    def _replay_for(self, batch: Batch) -> Replay | None:
        def key() -> Hashable:
            return batch.x.shape, batch.index is None, batch.program, self.method, self._replays.frozen()

        if (replay := self._replays.find(key())) or not self._replays.wants_more():
            return replay
        state = [*self._model.buffers(), *self._state.tensors().values()]
        replay = replay_attack(self.method, self._network, batch, state, self._replays)
        # Under a new key, since a first call may set up caches inside the model.
        return replay and self._replays.keep(key(), replay)

    def state_dict(self) -> dict[str, Tensor]:
        """The noise's seed and count, and the method's state. Not copies."""
        return {"key": make_key(self._seed, self._calls), **self._state.tensors()}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        self._state.load(saved)
        self._seed, self._calls = saved["key"].tolist()


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, compute: Callable[[], Tensor]) -> None:
        super().__init__()
        self.model, self._compute = model, compute

    def forward(self, x: Tensor) -> Tensor:
        return self._compute()


def _through(wrapper: DistributedDataParallel, compute: Callable[[], Tensor], x: Tensor) -> Tensor:
    """All passes count as one forward of the wrapper, which then reduces the next backward's gradients."""
    model, wrapper.module = wrapper.module, _Calling(wrapper.module, compute)
    try:
        return wrapper(x)
    finally:
        wrapper.module = model


def _place_in_job() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _needs_step(reason: str) -> str:
    return f"This method {reason}, which a loss alone cannot do. Use make_step."


def make_loss(
    model: nn.Module,
    method: str | type[Method] = "law",
    *,
    seed: int | None = None,
    check_inputs: bool = True,
    **options: Any,
) -> Loss:
    """A method's attack and loss, for your own backward pass: `loss = loss_fn(x, y)`.

    `options` are those of `make_step`, but for what belongs to the update: clipping, fp16 and averaging.
    """
    chosen, engine_options, seed, extent = read_options(method, seed, options)
    obstacles = {
        "perturbs the weights until after the update": chosen.weight_perturbation > 0,
        "updates the weights several times on each batch": chosen.updates_per_batch() > 1,
        "looks ahead or acts between epochs": type(chosen).close_epoch is not Method.close_epoch,
        "is to average the weights after each update": chosen.averaging != "none" and "averaging" in options,
    }
    for reason in filter(obstacles.get, obstacles):
        raise InputError(_needs_step(reason))
    if engine_options.clip_norm or engine_options.precision == "fp16":
        raise InputError("clip_norm and fp16's loss scaling belong to the update. Use make_step, or bf16.")
    if chosen.averaging != "none":
        logger.warning(
            "make_loss leaves out this method's weight averaging, since it never sees an update. "
            'Use make_step for it, or say averaging="none".'
        )
    return Loss(model, chosen, engine_options, seed, extent, check_inputs)
