"""Philox 4x32-10, a counter-based generator: the same words from Triton and from PyTorch.

A key is an int64 tensor (seed, step) on the device, so a captured graph draws afresh when the step advances.
A stream number tells apart the draws of one step.
"""

import itertools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

_LOW = 0xFFFFFFFF
# Less 2**32, which the high words make up for, so that no product overflows: numba leaves that undefined.
_MULTIPLIERS = (0xD2511F53 - 2**32, 0xCD9E8D57 - 2**32)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_LEAST_COMPILED, _MOST_SMALL_CALLS = 2**17, 4000

_small_calls = itertools.count()


def make_key(seed: int, step: int = 0, device: torch.device | str = "cpu") -> Tensor:
    return torch.tensor([seed, step], dtype=torch.int64, device=device)


def checked_key(key: Tensor | None, device: torch.device) -> Tensor:
    """`key`, or else a new one from PyTorch's generator."""
    if key is None:
        return torch.randint(2**62, (2,), device=device)
    if (key.shape, key.dtype, key.device) != ((2,), torch.int64, device):
        raise ValueError(f"A key is an int64 tensor (seed, step) on {device}. Make one with make_key().")
    return key.contiguous()


def repays_numba(values: int) -> bool:
    """Whether a call on the CPU is large, or small ones have cost about as much as loading numba would."""
    return values >= _LEAST_COMPILED or (values > 0 and next(_small_calls) >= _MOST_SMALL_CALLS)


def philox(seed: Any, step: Any, stream: int, counters: Any) -> tuple[Any, Any, Any, Any]:
    """The four 32-bit words of each counter. All are int64: tensors, arrays, or numba's scalars."""
    zero = counters & 0
    c0, c1, c2, c3 = counters & _LOW, counters >> 32, zero + (step & _LOW), zero + (stream & _LOW)
    k0, k1 = seed & _LOW, (seed >> 32) & _LOW
    for _ in range(10):
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c2 = (((second >> 32) + c2) ^ c1 ^ k0) & _LOW, (((first >> 32) + c0) ^ c3 ^ k1) & _LOW
        c1, c3 = second, first
        k0, k1 = k0 + _KEY_INCREMENTS[0], k1 + _KEY_INCREMENTS[1]
    return c0, c1 & _LOW, c2, c3 & _LOW


def words_reference(key: Tensor, stream: int, count: int) -> Tensor:
    """The words, count x 4, of each counter below `count`."""
    if key.is_cpu:
        # A hundred small operations, each of which costs NumPy far less than PyTorch.
        seed, step = key.tolist()
        return torch.from_numpy(np.stack(philox(seed, step, stream, np.arange(count)), 1))
    return torch.stack(philox(key[0], key[1], stream, torch.arange(count, device=key.device)), 1)


@triton.jit
def words(key: tl.tensor, stream: tl.tensor, counters: tl.tensor) -> tuple[tl.tensor, ...]:
    low = counters.to(tl.uint32)
    zero = low * 0
    step = tl.load(key + 1).to(tl.uint32)
    return tl.philox(
        tl.load(key), low, (counters >> 32).to(tl.uint32), zero + step, (zero + stream).to(tl.uint32)
    )


@triton.jit
def below(word: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """A whole number from 0 to `limit` - 1."""
    return ((word.to(tl.int64) * limit) >> 32).to(tl.int32)
