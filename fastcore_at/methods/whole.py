"""The whole batch, of which a method may be shown only a part."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Whole(Protocol):
    """Extends a sum or a mean over the samples in hand to the whole batch. Results are constants."""

    @property
    def share(self) -> float:
        """Of the whole batch, that in hand."""

    def sum(self, tensor: Tensor) -> Tensor: ...

    def mean(self, tensor: Tensor) -> Tensor: ...

    def average(self, tensors: Sequence[Tensor], dtype: torch.dtype = ...) -> None:
        """`mean` of each, in place."""


class Undivided:
    share = 1.0

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    mean = sum

    def average(self, tensors: Sequence[Tensor], dtype: torch.dtype = torch.float64) -> None:
        """They are the means already."""


UNDIVIDED: Whole = Undivided()
