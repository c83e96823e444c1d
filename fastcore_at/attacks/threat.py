"""The set of allowed perturbations, and the moves inside it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fastcore_at.attacks.noise import Noise
from fastcore_at.kernels import l2_step, sign_step
from fastcore_at.kernels.layout import sample_size
from fastcore_at.kernels.perturb import Amount, Norm
from fastcore_at.options import check_eps

Start = Literal["zero", "bernoulli", "uniform", "normal"]

DEFAULT_EPS = {"linf": 8 / 255, "l2": 0.5}


@dataclass(frozen=True)
class Threat:
    """Points of [0, 1] within `eps` of the image, in the given norm."""

    eps: float
    norm: Norm = "linf"

    def __post_init__(self) -> None:
        if self.norm == "linf":
            self.check_size(1)

    def check_size(self, values: int) -> None:
        """Refuse an eps that reaches right across the space of images with this many values."""
        check_eps(self.eps, 1 if self.norm == "linf" else values**0.5)

    def start(self, x: Tensor, kind: Start, noise: Noise, scale: float = 1.0, box: bool = True) -> Tensor:
        """A random point at `scale` times eps from `x`."""
        radius = scale * self.eps
        if kind == "zero":
            return x
        if self.norm == "linf":
            return noise.around(x, kind, radius, box)
        if kind != "uniform":
            return noise.around(x, kind, radius / sample_size(x) ** 0.5, box)
        direction = noise.around(torch.zeros_like(x), "normal", 1.0, box=False)
        return l2_step(x, direction, x, radius * noise.uniform(x, len(x)), radius, box)

    def step(
        self,
        point: Tensor,
        gradient: Tensor,
        x: Tensor,
        size: Amount,
        project: bool = True,
        box: bool = True,
        *,
        eps: Tensor | None = None,
    ) -> Tensor:
        """The steepest step of length `size`, brought back into the ball and into [0, 1].

        `eps` gives each sample a ball of its own.
        """
        radius = (self.eps if eps is None else eps) if project else torch.inf
        return (sign_step if self.norm == "linf" else l2_step)(point, gradient, x, size, radius, box)
