"""A set's images as the evaluator takes them, whatever their number."""

import math

import numpy as np
import torch
from torch import Tensor

from fastcore_at.evaluation.judge import Images
from fastcore_at.loaders import Data
from fastcore_at.loaders.guards import fits_in_memory, is_small
from fastcore_at.training.splits import as_tensors

_MOST_FLOAT_BYTES = 2**30


class _OnDemand:
    """Turned into floats batch by batch, and decoded then too if they are very many."""

    device = torch.device("cpu")

    def __init__(self, data: Data) -> None:
        self._data = data.load() if is_small(data.nbytes) and fits_in_memory(data.nbytes) else data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Tensor) -> Tensor:
        if not len(index):
            return torch.empty(0, *self._data.shape)
        return as_tensors(self._data.take(np.asarray(index)))[0]

    def fingerprint(self) -> str:
        return self._data.fingerprint()


def for_scoring(data: Data) -> tuple[Tensor | Images, Tensor]:
    if 4 * len(data) * math.prod(data.shape) <= _MOST_FLOAT_BYTES:
        return as_tensors(data)
    return _OnDemand(data), torch.from_numpy(data.labels)
