"""Philox 4x32-10, a counter-based generator: the same words from Triton and from PyTorch.

A key is an int64 tensor (seed, step) on the device, so a captured graph draws afresh when the step advances.
A stream number tells apart the draws of one step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOW = 0xFFFFFFFF
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)


def make_key(seed: int, step: int = 0, device: torch.device | str = "cpu") -> Tensor:
    return torch.tensor([seed, step], dtype=torch.int64, device=device)


def checked_key(key: Tensor | None, device: torch.device) -> Tensor:
    """`key`, or else a new one from PyTorch's generator."""
    if key is None:
        return torch.randint(2**62, (2,), device=device)
    if (key.shape, key.dtype, key.device) != ((2,), torch.int64, device):
        raise ValueError(f"A key is an int64 tensor (seed, step) on {device}. Make one with make_key().")
    return key.contiguous()


def words_reference(key: Tensor, stream: int, count: int) -> Tensor:
    """The four 32-bit words, as int64, of each counter below `count`."""
    counters = torch.arange(count, device=key.device)
    c0, c1, c2, c3 = counters & LOW, counters >> 32, key[1] & LOW, torch.full_like(key[1], stream)
    k0, k1 = key[0] & LOW, (key[0] >> 32) & LOW
    for _ in range(10):
        # The products wrap round in int64, which keeps all 64 bits.
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c2 = ((second >> 32) ^ c1 ^ k0) & LOW, ((first >> 32) ^ c3 ^ k1) & LOW
        c1, c3 = second, first
        k0, k1 = k0 + KEY_INCREMENTS[0], k1 + KEY_INCREMENTS[1]
    return torch.stack((c0, c1 & LOW, c2, c3 & LOW), dim=1)


@triton.jit
def words(key: tl.tensor, stream: tl.tensor, counters: tl.tensor) -> tuple[tl.tensor, ...]:
    low = counters.to(tl.uint32)
    zero = low * 0
    step = tl.load(key + 1).to(tl.uint32)
    return tl.philox(
        tl.load(key), low, (counters >> 32).to(tl.uint32), zero + step, (zero + stream).to(tl.uint32)
    )
