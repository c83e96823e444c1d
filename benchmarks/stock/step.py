"""A whole stock training step: attack, loss, backward, SGD and the weight average."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.stock.kernels import MOMENTUM, RATE, WEIGHT_DECAY
from benchmarks.stock.methods import METHODS
from benchmarks.stock.methods.base import FASTAT_DECAY, Batch, Compiler, Setup, uncompiled
from benchmarks.stock.network import Classifier

EAGER_STEPS = 3
"""Steps of each program before its capture. They compile, tune cuDNN and create the momentum."""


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


class _Graphs:
    """A CUDA graph for each program. They never run at once, so they share their memory."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._eager_steps: dict[bool, int] = defaultdict(int)
        self._captured: dict[bool, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, program: bool, compute: Callable[[], Tensor]) -> Tensor:
        if self._eager_steps[program] < EAGER_STEPS:
            self._eager_steps[program] += 1
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = compute()
            torch.cuda.synchronize()
            return loss
        if program not in self._captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
                self._captured[program] = graph, compute()
        graph, loss = self._captured[program]
        graph.replay()
        return loss


class StockStep:
    """`step(x, y, index)` trains `model` on one batch of the shape of `example`, and returns the loss.

    Call `begin_epoch` before each epoch. `index` is below `samples`.
    """

    def __init__(self, method: str, model: nn.Module, example: Tensor, samples: int, tuning: Tuning) -> None:
        torch.backends.cudnn.benchmark = True
        layout = torch.channels_last if tuning.channels_last else torch.contiguous_format
        model.to(memory_format=layout)
        self._x = torch.zeros_like(example, memory_format=layout)
        self._y, self._index = (example.new_empty(len(example), dtype=torch.int64) for _ in range(2))
        network = Classifier(model, tuning.half)
        self.method = METHODS[method](Setup(network, self._x, samples, tuning.compiler, tuning.fused_sgd))
        self._parameters, self._optimizer = list(model.parameters()), make_sgd(model, tuning.fused_sgd)
        weights = {name: value for name, value in model.state_dict().items() if value.is_floating_point()}
        self._weights = list(weights.values())
        averages = self.method.averaging != "none"
        self.average = {name: value.clone() for name, value in weights.items() if averages}
        self.average_updates = example.new_zeros((), dtype=torch.int64)
        self._auto_ema = tuning.compiler(_auto_ema)
        self._graphs = _Graphs() if tuning.graph and example.is_cuda else None
        self._batches = 0

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self._batches = 0
        self.method.begin_epoch(epoch, epochs)

    def __call__(self, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        self._x.copy_(x)
        self._y.copy_(y)
        if self.method.indexed:
            self._index.copy_(index)
        opens_period = self._batches % self.method.period == 0
        self._batches += 1
        compute = functools.partial(self._compute, Batch(self._x, self._y, self._index, opens_period))
        return compute() if self._graphs is None else self._graphs.run(opens_period, compute)

    def _compute(self, batch: Batch) -> Tensor:
        for _ in range(self.method.updates):
            loss, gate = self.method.loss(batch)
            self.method.backward(loss, self._parameters)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self.method.after_update()
            if self.method.averaging == "auto-ema":
                self._auto_ema(list(self.average.values()), self._weights, self.average_updates, gate)
            elif self.method.averaging == "ema":
                torch._foreach_lerp_(list(self.average.values()), self._weights, 1 - FASTAT_DECAY)
        return loss.detach()
