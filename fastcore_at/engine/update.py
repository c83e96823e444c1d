"""From gradients to new weights: unscaling, clipping, the optimiser and the average."""

import contextlib
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at.engine.perturbation import Perturbation
from fastcore_at.engine.precision import LossScale
from fastcore_at.engine.ranks import ALONE, Ranks
from fastcore_at.engine.reduction import Reduction
from fastcore_at.engine.weights import Flat, Layout, float_tensors
from fastcore_at.errors import InputError
from fastcore_at.kernels import sgd_average
from fastcore_at.kernels.proof import without_autocast

_RATES = ("lr", "momentum", "weight_decay")


class Update:
    """Plain SGD runs as our kernel, inside the graph. Any other optimiser takes its own step after it."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        averages: bool,
        loss_scale: LossScale | None,
        clip_norm: float,
        perturbs: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise InputError(
                f"{type(optimizer).__name__} needs more than a step's dense gradients. Use make_loss with it."
            )
        self._model, self._optimizer = model, optimizer
        self._averages, self._loss_scale, self._clip_norm = averages, loss_scale, clip_norm
        self._perturbs, self._ranks = perturbs, ranks
        self.is_perturbed = False
        self.average: Flat | None = None
        self._generation = 0
        self._allocate(float_tensors(model))
        self.refresh()

    def _allocate(self, tensors: dict[str, Tensor]) -> None:
        self._layout = layout = Layout(tensors)
        self.weights, self._gradient = layout.zeros(), layout.zeros()
        self._velocity: Flat | None = None
        self._blend, self._scale = (self.weights.values.new_ones(()) for _ in range(2))
        self._perturbation = Perturbation(layout, self.weights, self._ranks) if self._perturbs else None
        self._rates: list[Tensor] = []
        self._sent_rates: dict[tuple[int, int], float] = {}
        self._generation += 1
        if self._averages:
            earlier, self.average = self.average.views if self.average else {}, layout.zeros()
            for name, view in self.average.views.items():
                kept = name in earlier and earlier[name].shape == view.shape
                view.copy_(earlier[name] if kept else tensors[name].detach())

    def refresh(self) -> Hashable:
        """Take in whatever the user has changed. Returns what a captured step depends on."""
        tensors = float_tensors(self._model)
        home = self._layout.device, self._layout.dtype
        if any((tensor.device, tensor.dtype) != home for tensor in tensors.values()):
            raise InputError("The model has moved to another device or type. Make a new step for it.")
        if not self._layout.fits(tensors):
            self._allocate(tensors)
        for name, tensor in tensors.items():
            self.weights.adopt(name, tensor)

        groups = self._optimizer.param_groups
        group_of = {
            id(parameter): number for number, group in enumerate(groups) for parameter in group["params"]
        }
        self._groups = {
            name: group_of.pop(id(tensor)) for name, tensor in tensors.items() if id(tensor) in group_of
        }
        if group_of:
            raise InputError(f"The optimiser holds {len(group_of)} parameters that are not the model's.")
        self.trainable = {name: tensors[name] for name in self._groups if tensors[name].requires_grad}
        if not self.trainable:
            raise InputError("None of the optimiser's parameters requires a gradient.")
        self._fused = self._is_plain_sgd()
        if self._fused:
            self._adopt_momentum()
        self._send_rates(groups)
        nesterov = tuple(group.get("nesterov") for group in groups)
        return self._generation, self._fused, nesterov, tuple(self.trainable), tuple(self._groups.values())

    def _is_plain_sgd(self) -> bool:
        optimizer = self._optimizer
        if type(optimizer) is not torch.optim.SGD:
            return False
        hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        unusual = any(group.get("dampening") or group.get("maximize") for group in optimizer.param_groups)
        return not hooked and not unusual

    def _adopt_momentum(self) -> None:
        """Other optimisers keep their own state, and need no such buffer."""
        self._velocity = self._velocity or self._layout.zeros()
        for name, parameter in self.trainable.items():
            state = self._optimizer.state[parameter]
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = self._velocity.views[name].zero_().detach()
            self._velocity.adopt(name, state["momentum_buffer"])

    def _send_rates(self, groups: Sequence[dict[str, Any]]) -> None:
        for number, group in enumerate(groups):
            if number == len(self._rates):
                self._rates.append(self.weights.values.new_zeros(len(_RATES)))
            for place, key in enumerate(_RATES):
                if self._sent_rates.get((number, place)) != (rate := float(group.get(key) or 0)):
                    # fill_ passes the number as a kernel argument, so the host does not wait.
                    self._rates[number][place].fill_(rate)
                    self._sent_rates[number, place] = rate

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """No rate is 0 inside, as a cyclic one is at first: a proof in which no weight moves shows little."""
        held = [rates.clone() for rates in self._rates]
        try:
            for rates in self._rates:
                rates[0].clamp_(min=1e-3)
            yield
        finally:
            for rates, before in zip(self._rates, held, strict=True):
                rates.copy_(before)

    def mutated(self) -> list[Tensor]:
        return [flat.values for flat in (self.weights, self._velocity, self._gradient, self.average) if flat]

    def statistics(self) -> list[Tensor]:
        """The saved buffers, which follow the parameters in the flat weights."""
        names = [n for n, t in float_tensors(self._model).items() if not isinstance(t, nn.Parameter)]
        return [self.weights.stretch(names[0], names[-1])] if names else []

    def reduction(self, repeats: bool) -> Reduction:
        return Reduction(self._ranks, self.trainable, self._gradient, repeats)

    @property
    def rate(self) -> Tensor:
        """The first group's learning rate."""
        return self._rates[0][0]

    def perturbable(self) -> dict[str, Tensor]:
        names = self._perturbation.names if self._perturbation else ()
        return {name: self.trainable[name] for name in names if name in self.trainable}

    def perturb(self, gradients: dict[str, Tensor], share: float | Tensor) -> None:
        """The next step, real or not, acts on the perturbed weights, and then takes the perturbation out."""
        if self._perturbation is None or self.is_perturbed:
            raise InputError("Weights are perturbed once a step, by self.minimize with weight_perturbation.")
        self._perturbation.add(gradients, share, may_overflow=self._loss_scale is not None)
        self.is_perturbed = True

    @contextlib.contextmanager
    def unperturbed_on_failure(self) -> Iterator[None]:
        """A step that stops half way, for Ctrl-C or lack of memory, must not leave the weights perturbed."""
        try:
            yield
        except BaseException:
            if self.is_perturbed:
                self._remove_perturbation()
            raise

    def _remove_perturbation(self) -> None:
        if self._perturbation:
            self._perturbation.remove()
        self.is_perturbed = False

    def _runs(self, stepped: Collection[str]) -> Iterator[tuple[int | None, slice]]:
        """The flat buffer, in stretches of one parameter group. None stands for no gradient."""
        spans = self._layout.spans
        for group, run in itertools.groupby(
            spans, lambda name: self._groups[name] if name in stepped else None
        ):
            names = list(run)
            yield group, slice(spans[names[0]].start, spans[names[-1]].stop)

    def descend(self, gradients: dict[str, Tensor]) -> None:
        """A step at the current rate and weight decay that leaves the optimiser and the average alone."""
        self._gradient.fill(gradients)
        if self._ranks.joined:
            self._ranks.add_up(self._gradient.values.mul_(self._ranks.share))
        if self._loss_scale is not None:
            self._gradient.values.div_(self._loss_scale.value).nan_to_num_(0, 0, 0)
        for group, span in self._runs(gradients):
            if group is not None:
                weights, (rate, _, decay) = self.weights.values[span], self._rates[group]
                weights.addcmul_(self._gradient.values[span].addcmul_(weights, decay), rate, value=-1)
        self._remove_perturbation()

    def take(self, gradients: dict[str, Tensor]) -> None:
        if len(gradients) < len(self._groups):
            self._gradient.values.zero_()
        self._gradient.fill(gradients)

    def apply(self, stepped: Collection[str], blend: Tensor | None) -> None:
        """The part that a graph can hold. A parameter with no gradient is left alone, as in torch.optim."""
        scale = self._gradient_scale()
        if not self._fused:
            if scale is not None:
                self._gradient.values.mul_(self._scale.copy_(scale))
            if blend is not None:
                self._blend.copy_(blend)
            return
        assert self._velocity is not None
        # The average must not see perturbed weights, so it then has a launch of its own.
        for group, span in self._runs(stepped):
            average = self.average.values[span] if self.average and not self._perturbs else None
            if group is not None:
                sgd_average(
                    self.weights.values[span],
                    self._gradient.values[span],
                    self._velocity.values[span],
                    self._rates[group],
                    gradient_scale=scale,
                    average=average,
                    blend=None if average is None else blend,
                    nesterov=self._optimizer.param_groups[group]["nesterov"],
                )
            elif average is not None:
                sgd_average(self.weights.values[span], average=average, blend=blend)
        if self._perturbs:
            self._settle(blend)

    def _settle(self, blend: Tensor | None) -> None:
        self._remove_perturbation()
        if self.average:
            sgd_average(self.weights.values, average=self.average.values, blend=blend)

    def _gradient_scale(self) -> Tensor | None:
        """What undoes the loss scale and clips the norm. It is 0 after an fp16 overflow."""
        if self._loss_scale is None and not self._clip_norm:
            return None
        norm = torch.linalg.vector_norm(self._gradient.values)
        scale = torch.ones_like(norm) if self._loss_scale is None else self._loss_scale.value.reciprocal()
        if self._clip_norm:
            scale = scale * (self._clip_norm / (norm * scale + 1e-6)).clamp_(max=1)
        if self._loss_scale is None:
            return scale
        finite = norm.isfinite()
        self._loss_scale.update(finite)
        return torch.where(finite, scale, 0)

    def finish(self, stepped: Sequence[str]) -> None:
        """The part that follows the graph. `stepped` names the parameters that got a gradient."""
        # Schedulers warn unless they see that the optimiser has stepped.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        if self._fused:
            return
        # A replay does not say so itself.
        self.is_perturbed = self._perturbs
        with self.unperturbed_on_failure(), without_autocast():
            self._optimizer.zero_grad()
            if self._loss_scale is None or self._scale.item() > 0:
                for name in stepped:
                    self.trainable[name].grad = self._gradient.views[name]
                self._optimizer.step()
                self._optimizer.zero_grad()
        self._settle(self._blend)
