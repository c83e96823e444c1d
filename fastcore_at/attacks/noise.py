"""The random numbers of one step."""

import torch
from torch import Tensor

from fastcore_at.kernels.starts import random_start


class Noise:
    """Each draw takes the next stream of `key`, the device tensor (seed, step)."""

    def __init__(self, key: Tensor, first_stream: int = 0) -> None:
        self.key = key
        self._streams = first_stream

    def _next_stream(self) -> int:
        self._streams += 1
        return self._streams - 1

    def around(self, x: Tensor, kind: str, scale: float, box: bool = True) -> Tensor:
        """`x` plus "bernoulli", "uniform" or "normal" noise times `scale`, clipped to [0, 1] if `box`."""
        return random_start(kind, x, scale, self.key, self._next_stream(), box)

    def uniform(self, like: Tensor, *shape: int) -> Tensor:
        """Draws from U(0, 1), with the type and device of `like`."""
        return self.around(like.new_full((1, torch.Size(shape).numel()), 0.5), "uniform", 0.5).view(shape)
