"""ResNets for small images: a 3x3 stem, no max-pool and a global average pool."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def pool(x: Tensor) -> Tensor:
    return x.mean((2, 3))


def _activated(x: Tensor, silu: bool) -> Tensor:
    return F.silu(x) if silu else torch.relu_(x)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    if stride == 1 and inputs == outputs:
        return nn.Sequential()
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, silu: bool = False) -> None:
        super().__init__()
        self.silu = silu
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.shortcut = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        hidden = _activated(self.bn1(self.conv1(x)), self.silu)
        return _activated(self.bn2(self.conv2(hidden)).add_(self.shortcut(x)), self.silu)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1, self.bn1 = conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.shortcut = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.relu_(self.bn1(self.conv1(x)))
        hidden = torch.relu_(self.bn2(self.conv2(hidden)))
        return torch.relu_(self.bn3(self.conv3(hidden)).add_(self.shortcut(x)))


Block = Callable[[int, int, int], nn.Module]


def stages(block: Block, inputs: int, widths: Sequence[int], depths: Sequence[int]) -> list[nn.Sequential]:
    """One stage a width. Every stage but the first halves the image."""
    built: list[nn.Sequential] = []
    for width, depth in zip(widths, depths, strict=True):
        first = block(inputs, width, 2 if built else 1)
        built.append(nn.Sequential(first, *(block(width, width, 1) for _ in range(depth - 1))))
        inputs = width
    return built


class ResNet(nn.Module):
    def __init__(
        self,
        block: Block,
        stem: int,
        widths: Sequence[int],
        depths: Sequence[int],
        num_classes: int,
        channels: int = 3,
        silu: bool = False,
    ) -> None:
        super().__init__()
        self.silu = silu
        self.conv1, self.bn1 = conv(channels, stem, 3), nn.BatchNorm2d(stem)
        self.stage_names = [f"layer{number + 1}" for number in range(len(widths))]
        for name, stage in zip(self.stage_names, stages(block, stem, widths, depths), strict=True):
            self.add_module(name, stage)
        self.linear = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = _activated(self.bn1(self.conv1(x)), self.silu)
        for name in self.stage_names:
            x = getattr(self, name)(x)
        return self.linear(pool(x))


def resnet8(num_classes: int = 10, channels: int = 3, silu: bool = False) -> ResNet:
    return ResNet(partial(BasicBlock, silu=silu), 16, (16, 32, 64), (1, 1, 1), num_classes, channels, silu)


def resnet18(num_classes: int = 10, channels: int = 3, silu: bool = False) -> ResNet:
    block = partial(BasicBlock, silu=silu)
    return ResNet(block, 64, (64, 128, 256, 512), (2, 2, 2, 2), num_classes, channels, silu)


def resnet50(num_classes: int = 10, channels: int = 3) -> ResNet:
    return ResNet(Bottleneck, 64, (256, 512, 1024, 2048), (3, 4, 6, 3), num_classes, channels)
