"""Reads the arguments that the stand-ins share."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastcore_at.attacks import Threat
from fastcore_at.engine.inputs import check_types
from fastcore_at.errors import InputError
from fastcore_at.kernels.perturb import Norm

T = TypeVar("T")

NORMS: dict[str, Norm] = {"Linf": "linf", "L2": "l2"}
LOWER_CASE_NORMS: dict[str, Norm] = {"l_inf": "linf", "l_2": "l2"}


def pick(name: str, value: Any, supported: Mapping[str, T]) -> T:
    if value not in supported:
        raise InputError(f"{name}={value!r} is not supported. Use {' or '.join(map(repr, supported))}.")
    return supported[value]


def number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be one number, not {value!r}.") from None


def count(name: str, value: Any, least: int = 0) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    return int(value)


def radius(eps: Any, norm: Norm) -> float:
    if not (size := number("eps", eps)) >= 0:
        raise InputError(f"eps must not be negative, but is {eps}.")
    return Threat(size, norm).eps


def images_for(model: nn.Module, x: Tensor, *labels: Tensor) -> Tensor:
    """`x` as a constant of the model's type, once the batch's shapes and types have been checked."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    for y in labels or (torch.empty(getattr(x, "shape", ())[:1], dtype=torch.int64, device="meta"),):
        check_types(x, y)
    dtype = next((weight for weight in model.parameters() if weight.is_floating_point()), x).dtype
    if dtype.itemsize < 4:
        raise InputError(f"{dtype} is too coarse for a perturbation. Keep the model's weights in float32.")
    return x.detach().to(dtype)
