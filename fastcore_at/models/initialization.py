"""Initial weights that shorten a run: a whitening stem, and filters that start as the identity."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastcore_at.errors import InputError

# The expected length of a row of PyTorch's default weights.
_ROW_LENGTH = 3**-0.5
_MOST_PATCHES = 2**19


def _convolutions(model: nn.Module) -> list[nn.Conv2d]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d) and module.groups == 1]


@torch.no_grad()
def whiten_stem(model: nn.Module, images: Tensor, noise: float) -> None:
    """Set the first filters to the principal directions of the images' patches, each with both signs.

    The batch-norm that follows then whitens them. Directions weaker than `noise` are left out, since an
    attack of that size drowns them.
    """
    stem = next(iter(_convolutions(model)), None)
    if stem is None or stem.in_channels != images.shape[1]:
        raise InputError("whiten needs a model whose first convolution reads the images.")
    if any(side < size for side, size in zip(images.shape[2:], stem.kernel_size, strict=True)):
        raise InputError(f"whiten needs images no smaller than the first filters, {stem.kernel_size}.")
    images = images[: max(_MOST_PATCHES // images[0, 0].numel(), 1)]
    patches = F.unfold(images.double(), stem.kernel_size).transpose(0, 1).flatten(1)
    variances, directions = torch.linalg.eigh(torch.atleast_2d(patches.cov()))
    kept = directions.T[variances > noise**2].flip(0)[: stem.out_channels // 2] * _ROW_LENGTH
    stem.weight[: 2 * len(kept)] = torch.cat((kept, -kept)).view(-1, *stem.weight.shape[1:])


@torch.no_grad()
def start_as_identity(model: nn.Module) -> None:
    """Dirac initialisation: each spatial convolution after the stem passes its input channels on."""
    for convolution in _convolutions(model)[1:]:
        if min(convolution.kernel_size) > 1:
            nn.init.dirac_(convolution.weight[: convolution.in_channels])
