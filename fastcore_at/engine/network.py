"""Runs a model for a method, at the engine's precision."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fastcore_at.engine.precision import LossScale
from fastcore_at.errors import InputError
from fastcore_at.methods.network import Mode, Output
from fastcore_at.models import evaluating, logits_of


class ModelNetwork:
    """The `Network` of a plain module. `dtype` is that of its convolutions and matrix products."""

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        loss_scale: LossScale | None = None,
        features: str = "",
        *,
        fuse: bool = True,
        fp8: bool = False,
    ) -> None:
        self._model, self._dtype, self._loss_scale = model, dtype, loss_scale
        try:
            self._feature_module = model.get_submodule(features) if features else None
        except AttributeError:
            raise InputError(f"features={features!r} names no module of the model.") from None

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """A stretch in which the weights do not change. Read weight gradients only after it."""
        yield

    def __call__(self, images: Tensor) -> Output:
        # Autocast's cache of cast weights would go stale inside a graph.
        precision = torch.autocast(
            "cuda" if images.is_meta else images.device.type,
            self._dtype,
            enabled=self._dtype.itemsize < 4,
            cache_enabled=False,
        )
        with precision, self._collecting_features() as features:
            logits = logits_of(self._model(images))
        return Output(logits, features[-1] if features else None)

    def each(self, *images: Tensor) -> list[Output]:
        return [self(batch) for batch in images]

    def gradient(
        self, loss: Callable[[Output], Tensor], images: Tensor, *, mode: Mode = "train", keep: bool = False
    ) -> tuple[Tensor, Output]:
        images = images.detach().requires_grad_()
        with torch.enable_grad():
            with evaluating(self._model) if mode == "eval" else contextlib.nullcontext():
                output = self(images)
            scale = None if self._loss_scale is None else self._loss_scale.value
            (gradient,) = torch.autograd.grad(loss(output), images, scale, retain_graph=keep)
        return gradient if scale is None else gradient / scale, output if keep else output.detach()

    @contextlib.contextmanager
    def _collecting_features(self) -> Iterator[list[Tensor]]:
        seen: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            if self._feature_module is not None:
                # A copy, since an in-place activation may follow.
                hooks.enter_context(
                    self._feature_module.register_forward_hook(lambda _, args, out: seen.append(out.clone()))
                )
            else:
                for module in self._model.modules():
                    if isinstance(module, nn.Linear):
                        hooks.enter_context(
                            module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
                        )
            yield seen
