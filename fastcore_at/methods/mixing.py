"""Mixup and CutMix, drawn on the device."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor

from fastcore_at.attacks import Noise
from fastcore_at.methods.batch import Batch, Mixture
from fastcore_at.methods.state import read_images

Mix = Literal["none", "mixup", "cutmix"]


def mixed(batch: Batch, kind: Mix, noise: Noise) -> Batch:
    """Each image joined with another of the batch. One share, from U(0, 1), serves them all."""
    if kind == "none":
        return batch
    x = batch.x
    draws = noise.uniform(x, len(x) + 3)
    share, partners = draws[0], draws[3:].argsort(stable=True)
    other = read_images(x, partners)
    if kind == "mixup":
        x = torch.lerp(other, x, share)
    else:
        side = (1 - share).sqrt()
        pasted = _span(x.shape[-2], draws[1], side)[:, None] & _span(x.shape[-1], draws[2], side)
        x, share = torch.where(pasted, other, x), 1 - pasted.to(x.dtype).mean()
    x = torch.empty_like(batch.x).copy_(x) if x.stride() != batch.x.stride() else x
    return dataclasses.replace(batch, x=x, mixture=Mixture(batch.y.index_select(0, partners), share))


def _span(size: int, place: Tensor, side: Tensor) -> Tensor:
    offset = torch.arange(size, device=place.device) - (place * size).floor()
    half = (side * size / 2).floor()
    return (offset >= -half) & (offset < half)
