"""All that training holds between steps: how it is set up, kept equal on all ranks, saved and loaded."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from fastcore_at.engine.bookmark import Bookmark
from fastcore_at.engine.method_state import PREFIX, MethodState, check_fit
from fastcore_at.engine.metrics import Metrics
from fastcore_at.engine.options import EngineOptions, Extent
from fastcore_at.engine.precision import LossScale, step_precision
from fastcore_at.engine.ranks import Ranks
from fastcore_at.engine.sharing import Sharing
from fastcore_at.engine.task import task_for
from fastcore_at.engine.update import Update
from fastcore_at.engine.weights import float_tensors, home_of
from fastcore_at.errors import InputError
from fastcore_at.kernels import make_key
from fastcore_at.methods import Method, State

_BOOKMARK = "bookmark."


class TrainingState:
    """The part of `Engine` that takes no step."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        method: Method,
        options: EngineOptions,
        seed: int,
        extent: Extent,
        ranks: Ranks,
    ) -> None:
        self.model, self.method, self.options, self.extent, self.ranks = model, method, options, extent, ranks
        self.device, self.dtype = home_of(float_tensors(model).values())
        self.precision, self._pass_dtype = step_precision(options.precision, self.device, self.dtype)
        self._loss_scale = LossScale(self.device) if self.precision == "fp16" else None
        averages, perturbs = method.averaging != "none", method.weight_perturbation > 0
        self._update = Update(
            model, optimizer, averages, self._loss_scale, options.clip_norm, perturbs, ranks
        )
        self._bookmark = Bookmark(model, optimizer)
        self._method_state = MethodState()
        self._sharing: Sharing | None = None
        self.classes: int | None = None
        self.metrics = Metrics(self.device)
        self.key = make_key(seed, 0, self.device)
        self.average_updates = torch.zeros((), dtype=torch.int64, device=self.device)
        self.steps = 0

    def begin(self, x: Tensor, batch_size: int, pad: int = 0) -> int:
        """Try the model on images like `x`, and create the method's state if need be. Returns the classes."""
        is_first = self._sharing is None
        if is_first:
            self.ranks.follow_leader([self.key])
        features, samples = self.options.features, self.extent.samples
        task = task_for(self.model, self.method, x.to(self.dtype), self.key, features, batch_size, samples)
        self.classes = task.classes
        if is_first:
            state = self.method.create_state(task := replace(task, pad=pad, whole=self.ranks))
            self._method_state.adopt(state)
            self._sharing = Sharing(self.ranks, task, state)
            self._follow_leader()
        return task.classes

    @property
    def method_state(self) -> State:
        return self._method_state.values or {}

    def own_state(self) -> dict[str, Tensor]:
        """The part of `state_dict` that differs from rank to rank: a row for each place in its batch."""
        return {PREFIX + name: t for name, t in self._sharing.by_place.items()} if self._sharing else {}

    def _counters(self) -> dict[str, Tensor]:
        scale = self._loss_scale
        return {
            "key": self.key,
            "average_updates": self.average_updates,
            "metric_sums": self.metrics.sums,
            "metric_samples": self.metrics.samples,
            **({"loss_scale": scale.value, "calm_steps": scale.calm} if scale else {}),
        }

    def _mutated(self) -> list[Tensor]:
        """All that a step may change, its feed aside."""
        flat = {id(tensor) for tensor in float_tensors(self.model).values()}
        buffers = [buffer for buffer in self.model.buffers() if id(buffer) not in flat]
        named = self._counters() | self._method_state.tensors()
        return [*self._update.mutated(), *buffers, *named.values()]

    def _follow_leader(self) -> None:
        if self.ranks.joined:
            self._update.refresh()
            own = set(map(id, self.own_state().values()))
            self.ranks.follow_leader([tensor for tensor in self._mutated() if id(tensor) not in own])

    def _average(self) -> dict[str, Tensor]:
        views = self._update.average.views if self._update.average else {}
        return {f"average.{name}": view for name, view in views.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """What lasts between steps, besides the model's and the optimiser's own state. Not copies."""
        bookmark = {_BOOKMARK + name: tensor for name, tensor in self._bookmark.tensors.items()}
        return self._counters() | self._method_state.tensors() | bookmark | self._average()

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """A state that does not fit is refused, and changes nothing."""
        own = self._counters() | self._average()
        check_fit(own, {key: saved[key] for key in saved if not key.startswith((PREFIX, _BOOKMARK))})
        self._method_state.load(saved)
        for name, tensor in own.items():
            tensor.copy_(saved[name])
        marked = (key for key in saved if key.startswith(_BOOKMARK))
        self._bookmark.tensors = {key.removeprefix(_BOOKMARK): saved[key].clone() for key in marked}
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
