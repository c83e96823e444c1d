"""A model as a method sees it: no precision, graphs or fusion."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn

from fastcore_at.attacks.multistep import Mode, Passes
from fastcore_at.errors import InputError


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Output:
    """One forward pass. Logits and features are at least fp32, whatever the network ran in."""

    def __init__(self, logits: Tensor, features: Tensor | None) -> None:
        self.logits = at_least_fp32(logits)
        self._features = features
        self.has_features = features is not None

    @cached_property
    def features(self) -> Tensor:
        if self._features is None:
            raise InputError(
                "This method needs the model's features, but the model called no nn.Linear. "
                "Name the module whose output they are with the option features=NAME."
            )
        return at_least_fp32(self._features.flatten(1))

    def detach(self) -> "Output":
        return Output(self.logits.detach(), None if self._features is None else self._features.detach())


class Network(Passes, Protocol):
    def __call__(self, images: Tensor) -> Output:
        """A training pass, differentiable in the weights."""

    def each(self, *images: Tensor) -> list[Output]:
        """The same as one call for each batch, in order, with batch statistics apart. May be faster."""

    def gradient(
        self, loss: Callable[[Output], Tensor], images: Tensor, *, mode: Mode = "train", keep: bool = False
    ) -> tuple[Tensor, Output]:
        """An attack pass: the gradient of a scalar `loss` in `images`, and the output that it came from.

        Mode "train" leaves each layer's mode as it is; "eval" uses running statistics and no dropout.
        With `keep` the output stays differentiable in the weights. Without, it is a constant.
        """

    def constant(self, images: Tensor, *, mode: Mode = "train") -> Output:
        """A pass that nothing is differentiated through."""

    def differentiable_gradient(self, loss: Callable[[Output], Tensor], images: Tensor) -> Tensor:
        """The gradient of `loss` in `images`, itself differentiable in the weights."""

    def tapped(
        self, images: Tensor, taps: Mapping[str, Callable[[Tensor], Tensor]], *, attack: bool = False
    ) -> Output:
        """A pass in which each named module's output is replaced by what its function makes of it.

        A name may list alternatives, as in "layer1|block1". With `attack` the weights get no gradient.
        """

    def gradients(self, loss: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        """torch.autograd.grad, with the loss scaling that fp16 needs."""

    def beside(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """Run a method's own network, fused and at the engine's precision. The result is at least fp32."""

    def trial(self) -> AbstractContextManager[None]:
        """The running statistics are put back after the block."""

    def ahead(self, loss: Callable[[], Tensor]) -> AbstractContextManager[None]:
        """In the block, the network has taken one step down `loss`. Afterwards it is as it was.

        The step has the optimiser's current rate and weight decay, and no momentum.
        """

    def perturb_weights(self, loss: Callable[[], Tensor], share: float | Tensor) -> None:
        """Move each weight tensor up `loss` by `share` of its length, until the next step has been taken."""

    def rate(self) -> Tensor:
        """The current learning rate."""
