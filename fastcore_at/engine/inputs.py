"""Checks on the models and batches that users hand in."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fastcore_at.errors import InputError
from fastcore_at.models.modules import check_module


def unwrapped(model: nn.Module) -> nn.Module:
    check_module(model)
    if isinstance(model, DataParallel):
        raise InputError("DataParallel is not supported. Pass the plain module, or DistributedDataParallel.")
    return model.module if isinstance(model, DistributedDataParallel) else model


def check_types(x: Tensor, y: Tensor) -> None:
    if not isinstance(x, Tensor) or not isinstance(y, Tensor):
        raise InputError("Images and labels must be tensors.")
    if not x.is_floating_point():
        raise InputError(f"Images must be floats in [0, 1], not {x.dtype}. Divide 8-bit pixels by 255.")
    if x.ndim < 2 or len(x) == 0:
        raise InputError(f"Expected a batch of at least one image, but got shape {tuple(x.shape)}.")
    if y.shape != x.shape[:1] or y.is_floating_point():
        raise InputError(f"Expected {len(x)} integer labels, but got {y.dtype} of shape {tuple(y.shape)}.")


def check_values(x: Tensor, y: Tensor, classes: int) -> None:
    """Waits for the device."""
    darkest, brightest = torch.stack(x.aminmax()).tolist()
    # Resizing and blending can overshoot by a rounding.
    if not (darkest >= -1e-6 and brightest <= 1 + 1e-6):
        raise InputError(
            f"Images must lie in [0, 1], but these span {darkest:.4g} to {brightest:.4g}. "
            "Normalise inside the model, not in the data."
        )
    lowest, highest = torch.stack(y.aminmax()).tolist()
    if lowest < 0 or highest >= classes:
        raise InputError(f"Labels span {lowest} to {highest}, but the model has classes 0 to {classes - 1}.")


def form_of(model: nn.Module, x: Tensor) -> Hashable:
    """While this stays the same, so do the model's classes and the images' best layout."""
    return x.shape[1:], *(parameter.shape for parameter in model.parameters())


def check_index(index: Tensor | None, batch_size: int, samples: int | None) -> None:
    if index is None:
        return
    if index.shape != (batch_size,) or index.is_floating_point():
        raise InputError(
            f"Expected {batch_size} integer indices, but got {index.dtype} of shape {tuple(index.shape)}."
        )
    lowest, highest = torch.stack(index.aminmax()).tolist()
    if lowest < 0 or (samples is not None and highest >= samples):
        raise InputError(f"Indices span {lowest} to {highest}, but samples={samples}.")
