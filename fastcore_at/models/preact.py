"""Pre-activation ResNets and wide ResNets, with the parameter names of the published checkpoints."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from fastcore_at.models.resnet import Block, conv, pool, stages


class PreActBlock(nn.Module):
    projection_name = "shortcut"
    projects_activation = True

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv(outputs, outputs, 3)
        self.projects = stride != 1 or inputs != outputs
        if self.projects:
            self.add_module(self.projection_name, self.wrap(conv(inputs, outputs, 1, stride)))

    def wrap(self, projection: nn.Conv2d) -> nn.Module:
        return nn.Sequential(projection)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.relu_(self.bn1(x))
        shortcut = x
        if self.projects:
            shortcut = getattr(self, self.projection_name)(hidden if self.projects_activation else x)
        return self.conv2(torch.relu_(self.bn2(self.conv1(hidden)))).add_(shortcut)


class RawShortcutBlock(PreActBlock):
    """RobustBench's block. It has the same keys, and computes another function."""

    projects_activation = False


class WideBlock(PreActBlock):
    projection_name = "convShortcut"

    def wrap(self, projection: nn.Conv2d) -> nn.Module:
        return projection


class PreActResNet18(nn.Module):
    """The head reads a `grid` x `grid` map of averages."""

    def __init__(
        self,
        num_classes: int = 10,
        channels: int = 3,
        block: Block = PreActBlock,
        final_norm: bool = True,
        grid: int = 1,
    ) -> None:
        super().__init__()
        self.grid = grid
        self.conv1 = conv(channels, 64, 3)
        self.layer1, self.layer2, self.layer3, self.layer4 = stages(
            block, 64, (64, 128, 256, 512), (2, 2, 2, 2)
        )
        self.bn = nn.BatchNorm2d(512) if final_norm else None
        self.linear = nn.Linear(512 * grid**2, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.conv1(x)))))
        if self.bn is not None:
            x = torch.relu_(self.bn(x))
        if self.grid > 1:
            return self.linear(nn.functional.adaptive_avg_pool2d(x, self.grid).flatten(1))
        return self.linear(pool(x))


class WideResNet(nn.Module):
    def __init__(self, depth: int, width: int, num_classes: int = 10, channels: int = 3) -> None:
        super().__init__()
        self.conv1 = conv(channels, 16, 3)
        groups = stages(WideBlock, 16, (16 * width, 32 * width, 64 * width), [(depth - 4) // 6] * 3)
        self.block1, self.block2, self.block3 = (nn.Sequential(OrderedDict(layer=group)) for group in groups)
        self.bn1 = nn.BatchNorm2d(64 * width)
        self.fc = nn.Linear(64 * width, num_classes)
        nn.init.zeros_(self.fc.bias)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(pool(torch.relu_(self.bn1(x))))
