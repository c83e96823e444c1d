"""Every random number that a stock method draws."""

from typing import Literal

import torch
from torch import Tensor

Kind = Literal["bernoulli", "uniform", "normal"]


def centred(kind: Kind, like: Tensor) -> Tensor:
    """Either of -1 and 1, U(-1, 1) or N(0, 1)."""
    if kind == "normal":
        return torch.randn_like(like)
    # uniform_ is one launch eagerly, but the compiler fuses only rand.
    compiling = torch.compiler.is_compiling()
    values = torch.rand_like(like) * 2 - 1 if compiling else torch.empty_like(like).uniform_(-1, 1)
    return values.sign_() if kind == "bernoulli" else values


def shares(like: Tensor, *shape: int) -> Tensor:
    """U(0, 1)."""
    return torch.rand(shape, dtype=like.dtype, device=like.device)


def around(x: Tensor, scale: float, kind: Kind = "uniform", box: bool = True) -> Tensor:
    point = x.add(centred(kind, x), alpha=scale)
    return point.clamp_(0, 1) if box else point
