"""A model and images made in seconds, for timing attacks with no outside data.

An attack's cost depends on how many images resist it, so the model is really trained, and the class signal
ranges from well under eps to well over it.
"""

import torch
from torch import Tensor, nn

from fastcore_at.models import build_model

EPS = 8 / 255
_CLASSES, _SIDE, _TILE = 10, 32, 4
_STEPS, _BATCH = 150, 32


def _images(textures: Tensor, count: int) -> tuple[Tensor, Tensor]:
    y = torch.randint(_CLASSES, (count,))
    signal = 3 * EPS * torch.rand(count, 1, 1, 1) * textures[y]
    return (0.5 + signal + 0.05 * torch.randn_like(signal)).clamp(0, 1), y


def make(name: str, samples: int, device: torch.device) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    textures = torch.randn(_CLASSES, 3, _TILE, _TILE).sign().tile(_SIDE // _TILE, _SIDE // _TILE)
    model = build_model(name, _CLASSES).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=_STEPS)
    for _ in range(_STEPS):
        x, y = (part.to(device) for part in _images(textures, _BATCH))
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x.requires_grad_()), y), x)
        nn.functional.cross_entropy(model((x.detach() + EPS * gradient.sign()).clamp(0, 1)), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval(), *_images(textures, samples)
