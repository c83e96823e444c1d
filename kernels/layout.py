"""Argument handling that the image-sized kernels share."""

import torch
from torch import Tensor


def is_dense(images: Tensor) -> bool:
    """Whether each sample is one unbroken run of memory, right after the one before."""
    return images.is_contiguous() or images.is_contiguous(memory_format=torch.channels_last)


def laid_out_alike(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a flat offset means the same element in all of them."""
    return is_dense(first) and all(
        other.shape == first.shape
        and all(a == b or size == 1 for size, a, b in zip(first.shape, first.stride(), other.stride()))  # noqa: B905
        for other in others
        if other is not None
    )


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
    if not other.is_floating_point():
        raise ValueError(f"Expected a floating-point tensor, but got {other.dtype}.")
    other = other.detach()
    if laid_out_alike(images, other):
        return other
    return torch.empty_like(images, dtype=other.dtype).copy_(other)


def sample_size(images: Tensor) -> int:
    return images.shape[1:].numel()


def per_sample(values: Tensor, images: Tensor) -> Tensor:
    """One value for each sample, shaped to broadcast over its image."""
    return values.view(-1, *[1] * (images.ndim - 1))
