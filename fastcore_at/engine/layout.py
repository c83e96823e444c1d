"""The choice of memory format for a model's images."""

import logging

import torch
from torch import Tensor, nn

from fastcore_at.errors import InputError
from fastcore_at.models import evaluating, logits_of

logger = logging.getLogger("fastcore_at")


def probe(model: nn.Module, images: Tensor) -> tuple[torch.memory_format, int]:
    """The fastest memory format that the model takes, and its class count. Changes no state."""
    sample = images[:2].detach()

    def classes(layout: torch.memory_format) -> int:
        with torch.no_grad(), evaluating(model):
            return logits_of(model(torch.empty_like(sample, memory_format=layout).copy_(sample))).shape[1]

    try:
        count = classes(torch.contiguous_format)
    except RuntimeError as error:
        raise InputError(
            f"The model cannot take images of shape {tuple(images.shape[1:])}: {error}"
        ) from error
    try:
        if images.ndim == 4 and classes(torch.channels_last):
            return torch.channels_last, count
    except RuntimeError:
        logger.warning("The model fails on channels-last images, which are faster. Use reshape() for view().")
    return torch.contiguous_format, count
