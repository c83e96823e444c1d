"""FGSM-SDI, whose start comes from a second network."""

import torch
from torch import Tensor, nn

from benchmarks.stock.methods.base import EPS, Batch, CrossEntropy, Discarding, Setup, compiled


def _convolution(inputs: int = 64, outputs: int = 64, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


class Generator(nn.Module):
    """Turns an image and its gradient into a start. `half` turns bf16 autocast on."""

    def __init__(self, channels: int, half: bool) -> None:
        super().__init__()
        self.autocasts = half
        self.first = nn.Sequential(
            _convolution(2 * channels, bias=False), nn.BatchNorm2d(64, eps=1e-3), nn.ReLU(inplace=True)
        )
        self.branch = nn.Sequential()
        for convolution in (_convolution(), _convolution()):
            nn.init.xavier_uniform_(convolution.weight, nn.init.calculate_gain("relu"))
            self.branch.extend([nn.BatchNorm2d(64, affine=False), nn.PReLU(), convolution])
        self.last = nn.Sequential(nn.BatchNorm2d(64, affine=False), _convolution(outputs=channels))

    def forward(self, x: Tensor, gradient: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.autocasts):
            hidden = self.first(torch.cat((x, gradient.sign()), 1))
            output = self.last(hidden + self.branch(hidden))
        return x.add(output.to(x.dtype).tanh(), alpha=EPS)


class Sdi(Discarding):
    boxes, criterion, period = False, CrossEntropy(0.5), 20

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.generator = Generator(setup.example.shape[1], self.network.autocasts)
        if not setup.example.is_contiguous():
            self.generator.to(memory_format=torch.channels_last)
        self._optimizer = setup.adam(self.generator, weight_decay=5e-4)

    def start(self, batch: Batch) -> Tensor:
        x, y = batch.x, batch.y
        gradient, _ = self.slope(x, y)
        if batch.opens_period:
            self.generator.train()
            start = self._generate(x, gradient)
            self._generator_loss(start, self.slope(start, y)[0], x, y).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.generator.eval()
        with torch.no_grad():
            return self._generate(x, gradient)

    @compiled
    def _generate(self, x: Tensor, gradient: Tensor) -> Tensor:
        return self.generator(x, gradient)

    @compiled
    def _generator_loss(self, start: Tensor, gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return -self.criterion(self.frozen.network.logits(self.stepped(start, gradient, x)), y)
