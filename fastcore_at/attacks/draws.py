"""Random numbers that belong to a sample, whichever batch and place it is in.

`Noise` numbers the elements of a batch, so its draws move with the batch. Here each sample has a key, the
seed of its own SplitMix64 stream. Any stretch of that can be read in a few operators, with no state.
"""

import math

import torch
from torch import Tensor

from fastcore_at.kernels.perturb import Norm

# As int64, whose products wrap round.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
# With a half added, exact in fp32, and never 0 or 1.
_BITS = 23


def _top_bits(words: Tensor, shift: int) -> Tensor:
    return (words >> shift).bitwise_and_((1 << 64 - shift) - 1)


def _words(keys: Tensor | int, counters: Tensor) -> Tensor:
    words = (counters + 1) * _GOLDEN + keys
    for shift, factor in _ROUNDS:
        words.bitwise_xor_(_top_bits(words, shift)).mul_(factor)
    return words.bitwise_xor_(_top_bits(words, 31))


def sample_keys(seed: int, samples: Tensor, *streams: Tensor | int) -> Tensor:
    """A key for each of the numbered `samples`. `streams` tell apart attacks, targets and restarts."""
    keys = _words(seed, samples)
    for stream in streams:
        keys = _words(keys, torch.zeros_like(samples) + stream)
    return keys


def uniform(keys: Tensor, count: int, dtype: torch.dtype, first: Tensor | int = 0) -> Tensor:
    """`count` draws from U(0, 1) for each key, from place `first` of its stream on."""
    places = torch.arange(count, device=keys.device) + (
        first[:, None] if isinstance(first, Tensor) else first
    )
    return _top_bits(_words(keys[:, None], places), 64 - _BITS).to(dtype).add_(0.5).mul_(2.0**-_BITS)


def signs(draws: Tensor) -> Tensor:
    """-1 or 1, at even odds, from uniform draws."""
    return (draws - 0.5).sign_()


def on_sphere(keys: Tensor, like: Tensor, norm: Norm) -> Tensor:
    """For each key, a random image of length 1: uniform noise in Linf and normal noise in L2, rescaled."""
    noise = 2 * uniform(keys, like[0].numel(), like.dtype) - 1
    if norm == "l2":
        noise = noise.erfinv_()
    length = torch.linalg.vector_norm(noise, math.inf if norm == "linf" else 2, dim=1, keepdim=True)
    return (noise / length).view(like.shape)


def in_ball(keys: Tensor, like: Tensor, norm: Norm) -> Tensor:
    """PGD's start at eps 1: uniform noise in Linf, and a uniform length in a random direction in L2."""
    size = like[0].numel()
    if norm == "linf":
        return (2 * uniform(keys, size, like.dtype) - 1).view(like.shape)
    return (on_sphere(keys, like, norm).flatten(1) * uniform(keys, 1, like.dtype, size)).view(like.shape)
