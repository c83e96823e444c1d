"""A whole stock training step: attack, loss, backward, SGD and the gated average."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.stock.kernels import MOMENTUM, RATE, WEIGHT_DECAY
from benchmarks.stock.methods import METHODS, Compiler, uncompiled
from benchmarks.stock.network import Classifier

EAGER_STEPS = 3
"""Steps before the capture. They compile, tune cuDNN and create the momentum."""


@dataclass(frozen=True)
class Tuning:
    """The default is plain PyTorch. `graph` applies only on a GPU."""

    half: bool = False
    channels_last: bool = False
    fused_sgd: bool = False
    graph: bool = False
    compiler: Compiler = uncompiled


def make_sgd(model: nn.Module, fused: bool = False) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=fused or None)


def _auto_ema(average: list[Tensor], weights: list[Tensor], updates: Tensor, gate: Tensor) -> None:
    decay = ((updates + 1).to(weights[0].dtype) / (updates + 10)).clamp_max(0.999)
    gaps = torch._foreach_sub(weights, average)
    # _foreach_lerp_ would read the blend back to the host.
    torch._foreach_mul_(gaps, gate * (1 - decay))
    torch._foreach_add_(average, gaps)
    updates.add_(gate)


class StockStep:
    """`step(x, y)` trains `model` on one batch of the shape of `example`, and returns the loss."""

    def __init__(self, method: str, model: nn.Module, example: Tensor, tuning: Tuning) -> None:
        torch.backends.cudnn.benchmark = True
        layout = torch.channels_last if tuning.channels_last else torch.contiguous_format
        model.to(memory_format=layout)
        self.method = METHODS[method](Classifier(model, tuning.half), tuning.compiler)
        self._parameters, self._optimizer = list(model.parameters()), make_sgd(model, tuning.fused_sgd)
        weights = {name: value for name, value in model.state_dict().items() if value.is_floating_point()}
        self._weights = list(weights.values())
        self.average = {name: value.clone() for name, value in weights.items() if self.method.averages}
        self.average_updates = example.new_zeros((), dtype=torch.int64)
        self._auto_ema = tuning.compiler(_auto_ema)
        self._x = torch.empty_like(example, memory_format=layout)
        self._y = example.new_empty(len(example), dtype=torch.int64)
        self._stream = torch.cuda.Stream() if tuning.graph and example.is_cuda else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._eager_steps = 0

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        self._x.copy_(x)
        self._y.copy_(y)
        if self._stream is None:
            return self._compute()
        if self._eager_steps < EAGER_STEPS:
            self._eager_steps += 1
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = self._compute()
            torch.cuda.synchronize()
            return loss
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._loss = self._compute()
        self._graph.replay()
        return self._loss

    def _compute(self) -> Tensor:
        loss, gate = self.method.loss(self._x, self._y)
        torch.autograd.backward(loss, inputs=self._parameters)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if gate is not None:
            self._auto_ema(list(self.average.values()), self._weights, self.average_updates, gate)
        return loss.detach()
