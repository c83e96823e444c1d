"""The choice of memory format for a model's images."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastcore_at.errors import InputError, is_out_of_memory
from fastcore_at.models import evaluating, logits_of

logger = logging.getLogger("fastcore_at")


def probe(model: nn.Module, images: Tensor) -> tuple[torch.memory_format, int]:
    """The fastest memory format that the model takes, and its class count. Changes no state."""
    with refusing_shape(images):
        classes = _classes(model, images, torch.contiguous_format)
    return fastest_layout(model, images), classes


def fastest_layout(model: nn.Module, images: Tensor) -> torch.memory_format:
    """For a model that is known to take contiguous `images`."""
    try:
        if images.ndim == 4 and _classes(model, images, torch.channels_last):
            return torch.channels_last
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        _say_slower(type(model).__name__)
    return torch.contiguous_format


@functools.cache
def _say_slower(name: str) -> None:
    logger.warning("%s fails on channels-last images, so it runs slower. Use reshape() for view().", name)


@contextlib.contextmanager
def refusing_shape(images: Tensor) -> Iterator[None]:
    """Round a model's first pass."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model cannot take images of shape {tuple(images.shape[1:])}: {error}"
        ) from error


def _classes(model: nn.Module, images: Tensor, layout: torch.memory_format) -> int:
    with torch.no_grad(), evaluating(model):
        return logits_of(model(images[:2].detach().clone(memory_format=layout))).shape[1]
