"""A classifier that also returns its features, and its twins for passes that do not train it."""

import copy
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)
Output = tuple[Tensor, Tensor]
"""Logits and features."""


class Classifier(nn.Module):
    """Shares the tensors of `model`, which must end in a Linear. `half` turns bf16 autocast on."""

    def __init__(self, model: nn.Module, half: bool) -> None:
        super().__init__()
        head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        self.body = _rebuilt(model, {id(head): nn.Identity()})
        self.head, self.autocasts = head, half

    def forward(self, *batches: Tensor) -> list[Output]:
        """One pass a batch. They share an autocast scope, so that each weight is cast once."""
        dtype, outputs = batches[0].dtype, []
        with torch.autocast(batches[0].device.type, torch.bfloat16, enabled=self.autocasts):
            for batch in batches:
                features = self.body(batch)
                outputs.append((self.head(features), features))
        return [(logits.to(dtype), features.to(dtype)) for logits, features in outputs]

    def logits(self, images: Tensor) -> Tensor:
        return self(images)[0][0]


def input_gradient(
    network: Classifier, objective: Callable[[Tensor], Tensor], images: Tensor, differentiable: bool = False
) -> tuple[Tensor, Output]:
    """The gradient in `images` of `objective(logits)`, and an output that can be backed through again."""
    if not torch.compiler.is_compiling():
        leaf = images.detach().requires_grad_()
        (output,) = network(leaf)
        value, kept = objective(output[0]), network.head.weight.requires_grad
        return torch.autograd.grad(value, leaf, retain_graph=kept, create_graph=differentiable)[0], output
    # A compiled backward finds every gradient at each call, so this one goes in the forward.
    differentiate = torch.func.grad(_functional_pass, has_aux=True)
    gradient, output = differentiate(images, dict(network.named_buffers()), network, objective)
    return gradient if differentiable else gradient.detach(), output


def _functional_pass(
    images: Tensor, buffers: dict[str, Tensor], network: Classifier, objective: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Output]:
    # Batch-norm may update its statistics under torch.func only if they are arguments.
    (output,) = torch.func.functional_call(network, buffers, (images,))
    return objective(output[0]), output


class Frozen:
    """`network` is the same network with constant weights, or a compiled attack would find their gradients.

    Under autocast it keeps bf16 weights, so that ten attack passes do not cast them ten times.
    """

    def __init__(self, live: Classifier) -> None:
        cast = [m for m in live.modules() if live.autocasts and isinstance(m, nn.Conv2d | nn.Linear)]
        sources = [weight for module in cast for weight in module.parameters()]
        self._sources = [weight.detach() for weight in sources]
        self._copies = [weight.bfloat16() for weight in self._sources]
        constants = {id(weight): weight.detach() for weight in live.parameters()}
        constants.update(zip(map(id, sources), self._copies, strict=True))
        self.network = _rebuilt(live, {key: nn.Parameter(value, False) for key, value in constants.items()})

    def refresh(self) -> None:
        if self._copies:
            torch._foreach_copy_(self._copies, self._sources)


def probing(live: Classifier) -> Classifier:
    """The same network without running statistics. Only its convolutions and Linears get gradients."""
    constants = {id(p): nn.Parameter(p.detach(), False) for p in live.parameters() if p.ndim == 1}
    return _rebuilt(live, {**constants, **{id(buffer): None for buffer in live.buffers()}})


def _rebuilt(model: Model, replacements: dict[int, object]) -> Model:
    """New modules round the same tensors, but for `replacements`, which go by id."""
    shared: dict[int, object] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, shared | replacements)
