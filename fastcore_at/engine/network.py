"""Runs a model for a method, at the engine's precision, on fused kernels where they pay."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from fastcore_at.attacks.multistep import Mode, Slope
from fastcore_at.engine.fusion import Fuser, Purpose, Weights, accelerate, plain
from fastcore_at.engine.loops import Loops
from fastcore_at.engine.narrow_images import NarrowImagesInFp32
from fastcore_at.engine.precision import LossScale
from fastcore_at.engine.swaps import contiguous_filters, copied_statistics
from fastcore_at.engine.taps import Tap, Taps, find_module, run_hooked
from fastcore_at.engine.update import Update
from fastcore_at.engine.weights import restoring
from fastcore_at.errors import InputError
from fastcore_at.kernels.fallback import abandon
from fastcore_at.methods.network import Output, at_least_fp32
from fastcore_at.models import evaluating, logits_of

# The loss scale suits the mean loss of a batch of about this size. A summed loss would overflow under it.
_SCALED_BATCH = 128


class ModelNetwork:
    """The `Network` of a plain module. `dtype` is that of its convolutions and matrix products.

    With `fp8`, the fused attack passes that are not kept run their convolutions in FP8.
    Only with `update` can it perturb the weights or look ahead.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        loss_scale: LossScale | None = None,
        features: str = "",
        *,
        fuse: bool = True,
        fp8: bool = False,
        update: Update | None = None,
    ) -> None:
        self._model, self._dtype, self._loss_scale, self._fp8 = plain(model), dtype, loss_scale, fp8
        self._feature_module = find_module(self._model, features, "features") if features else None
        if fp8 and not (fuse and dtype.itemsize == 2):
            raise InputError("FP8 attacks need the fused network, at precision bf16 or fp16.")
        self._fuser = Fuser(self._model, self._feature_module) if fuse else None
        self._update, self.loops = update, Loops()
        self._weights: Weights | None = None
        self._one: Tensor | None = None
        self._taps: dict[tuple[str, ...], tuple[Taps, Fuser | None]] = {}
        self._others: dict[nn.Module, nn.Module] = {}

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """A stretch in which only this network's own passes change the model, and not its weights.

        Inside it, weights are cast and folded once. Read weight gradients only after it.
        """
        outer, self._weights = self._weights, Weights(self._dtype)
        try:
            with _keeping_autocast_cache():
                yield
        finally:
            self._weights.join()
            self._one = None
            # What was done inside a nested step is unknown to the outer one.
            self._weights = None if outer is None else Weights(self._dtype)

    def __call__(self, images: Tensor) -> Output:
        return self._run([images], self._fuser, attack=False)[0]

    def each(self, *images: Tensor) -> list[Output]:
        return self._run(images, self._fuser, attack=False) if images else []

    def gradient(
        self, loss: Callable[[Output], Tensor], images: Tensor, *, mode: Mode = "train", keep: bool = False
    ) -> tuple[Tensor, Output]:
        images = images.detach().requires_grad_()
        statistics = copied_statistics(self._model) if mode == "eval" and keep else contextlib.nullcontext()
        with torch.enable_grad():
            with self._in_mode(mode), statistics:
                (output,) = self._run([images], self._fuser, attack=not keep)
            (gradient,) = self._differentiate(loss(output), [images], retain_graph=keep)
        return gradient, output if keep else output.detach()

    def pullback(self, slope: Slope, images: Tensor, *, mode: Mode = "train") -> tuple[Tensor, Tensor]:
        images = images.detach().requires_grad_()
        with torch.enable_grad(), self._in_mode(mode):
            (output,) = self._run([images], self._fuser, attack=True)
        logits = output.logits.detach()
        if self._loss_scale is None:
            return torch.autograd.grad(output.logits, images, slope(logits))[0], logits
        scale = self._loss_scale.value / max(len(images), _SCALED_BATCH)
        return torch.autograd.grad(output.logits, images, slope(logits) * scale)[0] / scale, logits

    def repeat(self, step: Callable[[int], None], counts: Tensor, size: int, sure: int = 1) -> None:
        self.loops.repeat(step, counts, size, sure)

    def constant(self, images: Tensor, *, mode: Mode = "train") -> Output:
        with torch.no_grad(), self._in_mode(mode):
            return self(images)

    def _in_mode(self, mode: Mode) -> contextlib.AbstractContextManager[None]:
        return evaluating(self._model) if mode == "eval" else contextlib.nullcontext()

    def differentiable_gradient(self, loss: Callable[[Output], Tensor], images: Tensor) -> Tensor:
        # On the CPU, a channels-last double backward is up to three times slower.
        images = (images.contiguous() if images.is_cpu else images).detach().requires_grad_()
        layout = contiguous_filters(self._model) if images.is_cpu else contextlib.nullcontext()
        # Batch-norm saves its running statistics, unread, and autograd objects when a fused pass moves them.
        with layout, torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            # The fused kernels have no second derivative: they would redo the pass on stock operators.
            (output,) = self._run([images], None, attack=False)
            return self._differentiate(loss(output), [images], create_graph=True)[0]

    def tapped(self, images: Tensor, taps: Mapping[str, Tap], *, attack: bool = False) -> Output:
        if (names := tuple(taps)) not in self._taps:
            sites = Taps(self._model, names)
            self._taps[names] = sites, self._fuser and Fuser(self._model, self._feature_module, sites.relays)
        sites, fuser = self._taps[names]
        with sites.relaying(taps.values()):
            return self._run([images], fuser, attack, sites.relays)[0]

    def gradients(self, loss: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._differentiate(loss, tensors)

    def beside(self, module: nn.Module, inputs: Tensor) -> Tensor:
        if module not in self._others:
            self._others[module] = accelerate(module) if self._fuser else module
        # Its weights may change within the step.
        with self._autocast(inputs.device, caching=False), self._sound_weight_gradients(inputs.device):
            return at_least_fp32(self._others[module](inputs))

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        with restoring(self._model.buffers()), self.step():
            yield

    def perturb_weights(self, loss: Callable[[], Tensor], share: float | Tensor) -> None:
        update = self._trained()
        with self.trial():
            gradients = self._scaled_gradients(loss(), update.perturbable())
        update.perturb(gradients, share)

    @contextlib.contextmanager
    def ahead(self, loss: Callable[[], Tensor]) -> Iterator[None]:
        update = self._trained()
        with restoring([update.weights.values]), update.unperturbed_on_failure(), self.trial():
            with self.step():
                gradients = self._scaled_gradients(loss(), update.trainable)
            update.descend(gradients)
            del gradients
            yield

    def rate(self) -> Tensor:
        return self._trained().rate

    def _trained(self) -> Update:
        if self._update is None:
            raise InputError("This network is not being trained, so its weights cannot move.")
        return self._update

    def _scaled_gradients(self, loss: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not parameters:
            return {}
        scale = self._loss_scale.value if self._loss_scale else None
        found = torch.autograd.grad(loss, list(parameters.values()), scale, allow_unused=True)
        return {name: value for name, value in zip(parameters, found, strict=True) if value is not None}

    def _differentiate(self, value: Tensor, tensors: Sequence[Tensor], **options: bool) -> list[Tensor]:
        if self._loss_scale is None:
            return list(torch.autograd.grad(value, tensors, self._one_like(value), **options))
        scale = self._loss_scale.value
        return [gradient / scale for gradient in torch.autograd.grad(value, tensors, scale, **options)]

    def _one_like(self, value: Tensor) -> Tensor | None:
        """Autograd would launch a kernel to make this for every attack pass."""
        if self._weights is None or value.ndim:
            return None
        if self._one is None or self._one.dtype != value.dtype:
            self._one = torch.ones_like(value)
        return self._one

    def _autocast(self, device: torch.device, caching: bool = True) -> torch.autocast:
        # So the CPU's plain model casts once a step. A cast made without a gradient must not be kept.
        caches = device.type == "cpu" and self._weights is not None and torch.is_grad_enabled() and caching
        kind = "cuda" if device.type == "cuda" else "cpu"
        return torch.autocast(kind, self._dtype, enabled=self._dtype.itemsize < 4, cache_enabled=caches)

    def _sound_weight_gradients(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        is_at_risk = device.type == "cpu" and self._dtype == torch.bfloat16 and torch.is_grad_enabled()
        return NarrowImagesInFp32() if is_at_risk else contextlib.nullcontext()

    def _run(
        self,
        batches: Sequence[Tensor],
        fuser: Fuser | None,
        attack: bool,
        taps: Mapping[nn.Module, Tap] | None = None,
    ) -> list[Output]:
        device, weights = batches[0].device, self._weights or Weights(self._dtype)
        with self._autocast(device):
            program = fuser and fuser.program(batches[0], self._dtype)
            if program and program.finds_features:
                purpose = Purpose(self._dtype, attack, attack and self._has_fp8(device), wide_head=True)
                results = program.run(batches, weights, purpose)
            else:
                weights.forget_statistics()
                with contextlib.nullcontext() if attack else self._sound_weight_gradients(device):
                    results = [self._run_plain(batch, taps or {}) for batch in batches]
        return [Output(logits_of(logits), features) for logits, features in results]

    def _has_fp8(self, device: torch.device) -> bool:
        if self._fp8 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
            abandon("FP8 attacks", RuntimeError("they need compute capability 8.9 or newer"))
            return False
        return self._fp8

    def _run_plain(self, images: Tensor, taps: Mapping[nn.Module, Tap]) -> tuple[Tensor, Tensor | None]:
        return run_hooked(self._model, images, self._feature_module, taps)


@contextlib.contextmanager
def _keeping_autocast_cache() -> Iterator[None]:
    """Autocast's cast weights last for the block and no longer, whatever the caller has entered."""
    torch.clear_autocast_cache()
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
