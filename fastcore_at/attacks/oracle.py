"""What an attack may ask of a model: logits, and the gradient of a loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from fastcore_at.kernels.layout import laid_out_as

OfLogits = Callable[[Tensor], Tensor]


def lengths(images: Tensor, norm: str) -> Tensor:
    """Each sample's Linf or L2 norm. NaN is passed on."""
    axes = tuple(range(1, images.ndim))
    if norm == "linf" and images.is_cpu:
        # Several times faster there than vector_norm.
        return images.abs().amax(axes)
    return torch.linalg.vector_norm(images, torch.inf if norm == "linf" else 2, axes)


class Slope(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor
    """Of each sample's loss times its `scale`, with the strides of the point."""
    scale: Tensor
    sound: Tensor
    """Whether the gradient is finite, and large enough to have kept its digits."""


class Oracle:
    """Runs `model` as it is, in the mode that it is in."""

    gain = 1.0
    """The size to which each sample's gradient is brought at the logits."""
    faintest = 0.0
    """An input gradient that is nowhere larger than this is unsound."""

    def __init__(self, model: OfLogits) -> None:
        self._model = model

    def stretch(self) -> AbstractContextManager[None]:
        """A block in which the weights do not change, so that work on them can be shared."""
        return nullcontext()

    def logits(self, point: Tensor) -> Tensor:
        with torch.no_grad():
            return self._model(point)

    def slope(self, loss: OfLogits, point: Tensor) -> Slope:
        found: list[Tensor] = []

        def total(logits: Tensor) -> Tensor:
            detached = logits.detach().requires_grad_()
            values = loss(detached)
            (seed,) = torch.autograd.grad(values.sum(), detached)
            # Backward is linear in each sample, so its own scale keeps it clear of underflow and overflow.
            scale = self.gain / lengths(seed, "linf").clamp_min(1e-30)
            found.extend((detached.detach(), values.detach(), scale))
            return (logits * (seed * scale[:, None])).sum()

        with torch.enable_grad():
            gradient = laid_out_as(point, self._gradient(total, point))
        logits, values, scale = found
        peak = lengths(gradient, "linf")
        return Slope(logits, values, gradient, scale, (peak > self.faintest) & (peak < torch.inf))

    def _gradient(self, total: OfLogits, point: Tensor) -> Tensor:
        point = point.detach().requires_grad_()
        return torch.autograd.grad(total(self._model(point)), point)[0]
