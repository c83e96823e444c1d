"""Small helpers for any nn.Module."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at.errors import InputError


class Normalized(nn.Module):
    """Lets a model that expects standardised inputs take images in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.model = model
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values).view(1, -1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.model((x - self.mean) / self.std)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for the block. Each layer then gets its own mode back, so frozen ones stay frozen."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        try:
            model.eval()
        except NotImplementedError:
            # torch.export's modules have their mode built in, and stop eval() before it reaches the rest.
            for module, _ in modes:
                module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def logits_of(output: Any) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim != 2:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"The model must return logits of shape (batch, classes), but returned {found}.")
    return output


def check_module(model: object) -> None:
    if isinstance(model, str | os.PathLike):
        raise InputError(f"Expected an nn.Module, not a path. Use fat.load({os.fspath(model)!r}).")
    if not isinstance(model, nn.Module):
        hint = " Call it to make one." if callable(model) else ""
        raise InputError(f"Expected an nn.Module, not a {type(model).__name__}.{hint}")
