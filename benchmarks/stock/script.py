"""What a user would write in place of `train` and `eval`, on plain PyTorch.

It does less than they do: no augmentation, no validation, and nothing to resume from.
"""

import sys

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.stock.methods.base import EPS
from benchmarks.stock.step import StockStep, Tuning
from fastcore_at.models import build_model

_BATCH = 128


def _floats(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2) / 255


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    # Over one short epoch, torch.compile costs more than it saves.
    half = images.is_cuda or torch.cpu._is_avx512_bf16_supported()
    tuning = Tuning(half=half, channels_last=True, fused_sgd=True, graph=True)
    step = StockStep("law", model, _floats(images[:_BATCH]), len(images), tuning)
    for rows in torch.randperm(len(images), device=images.device).split(_BATCH)[: len(images) // _BATCH]:
        step(_floats(images[rows]), labels[rows], rows)
    torch.save(model.state_dict(), "stock.pt")


def evaluate(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """The images that are wrong when clean, or broken by an earlier step, are attacked no further."""
    model.eval().requires_grad_(False).to(memory_format=torch.channels_last)
    clean = robust = 0
    for x, y in zip(map(_floats, images.split(_BATCH)), labels.split(_BATCH), strict=True):
        right = model(x).argmax(1) == y
        x, y, clean = x[right], y[right], clean + int(right.sum())
        point = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1)
        for _ in range(10):
            logits = model(point.requires_grad_())
            (gradient,) = torch.autograd.grad(F.cross_entropy(logits, y, reduction="sum"), point)
            point = (point.detach() + EPS / 4 * gradient.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
            point, x, y = (tensor[logits.argmax(1) == y] for tensor in (point, x, y))
        robust += int((model(point).argmax(1) == y).sum())
    print(f"clean {100 * clean / len(images):.2f}, pgd-10 {100 * robust / len(images):.2f}")


def main(job: str, data: str, name: str, device: str, weights: str = "") -> None:
    arrays, split = np.load(data), "train" if job == "train" else "test"
    images, labels = (torch.from_numpy(arrays[f"{part}_{split}"]).to(device) for part in "xy")
    model = build_model(name, int(arrays["y_train"].max()) + 1, images.shape[3]).to(device)
    if job == "train":
        return train(model, images, labels)

    from safetensors.torch import load_file

    model.load_state_dict(load_file(weights))
    return evaluate(model, images, labels)


if __name__ == "__main__":
    main(*sys.argv[1:])
