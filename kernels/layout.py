"""Argument handling that the image-sized kernels share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOST_ELEMENTS = 2**31 - 2**24
"""What 32-bit offsets reach. The margin covers the lanes of a last block that hang over the end."""
_CACHED_VALUES = 2**19


def is_dense(images: Tensor) -> bool:
    """Whether each sample is one unbroken run of memory, right after the one before."""
    return images.is_contiguous() or images.is_contiguous(memory_format=torch.channels_last)


def laid_out_alike(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a flat offset means the same element in all of them."""
    present = (other for other in others if other is not None)
    return is_dense(first) and all(other.shape == first.shape and _in_step(first, other) for other in present)


def _in_step(first: Tensor, other: Tensor) -> bool:
    strides = zip(first.shape, first.stride(), other.stride(), strict=True)
    return first.stride() == other.stride() or all(a == b or size == 1 for size, a, b in strides)


def walkable(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a kernel can walk through each sample of all of them with one 32-bit offset."""
    return sample_size(first) <= MOST_ELEMENTS and laid_out_alike(first, *others)


def as_images(images: Tensor) -> Tensor:
    """A dense constant batch, of a type fine enough to hold a perturbation."""
    if images.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"Images must be float32 or float64, not {images.dtype}.")
    if images.ndim < 2:
        raise ValueError(f"Images need a batch dimension, but have shape {tuple(images.shape)}.")
    if images.layout != torch.strided or 0 in images.shape[1:]:
        raise ValueError("Images must be a strided tensor, with at least one value for each sample.")
    images = images.detach()
    return images if is_dense(images) else images.contiguous()


def laid_out_as(images: Tensor, other: Tensor) -> Tensor:
    """`other` as a constant with the strides of the dense `images`."""
    if (other.shape, other.device) != (images.shape, images.device):
        raise ValueError(
            f"Expected shape {tuple(images.shape)} on {images.device}, "
            f"but got {tuple(other.shape)} on {other.device}."
        )
    if not other.is_floating_point() or other.layout != torch.strided:
        raise ValueError(f"Expected a strided floating-point tensor, but got {other.dtype}, {other.layout}.")
    other = other.detach()
    if is_dense(images) and _in_step(images, other):
        return other
    return torch.empty_like(images, dtype=other.dtype).copy_(other)


def check_norm(norm: str) -> None:
    if norm not in ("linf", "l2"):
        raise ValueError(f"Unknown norm {norm!r}. Use linf or l2.")


def sample_size(images: Tensor) -> int:
    return images.shape[1:].numel()


def per_sample(values: Tensor, images: Tensor) -> Tensor:
    """One value for each sample, shaped to broadcast over its image."""
    return values.view(-1, *[1] * (images.ndim - 1))


def in_pieces(*tensors: Any) -> Iterable[tuple[Any, ...]]:
    """On the CPU, matching slices of rows that stay in the cache through many passes. None stays None."""
    first = tensors[0]
    if not first.is_cpu or first.numel() <= (most := _CACHED_VALUES * torch.get_num_threads()):
        return [tensors]
    rows = max(most // sample_size(first), 2)
    starts = range(0, len(first), rows)
    return (
        tuple(t[start : start + rows] if isinstance(t, Tensor) else t for t in tensors) for start in starts
    )
