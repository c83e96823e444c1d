"""The engine inside a user's own training loop."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at.engine.engine import Engine, EngineOptions
from fastcore_at.engine.inputs import check_types, check_values
from fastcore_at.engine.layout import probe
from fastcore_at.methods import Method, create_method, find_method
from fastcore_at.options import convert_all, option_types


class _Inputs:
    """Fixed tensors that each batch of one shape is copied into."""

    def __init__(self, engine: Engine, shape: torch.Size, layout: torch.memory_format) -> None:
        self.x = torch.empty(shape, dtype=engine.dtype, device=engine.device, memory_format=layout)
        self.y = torch.empty(shape[0], dtype=torch.int64, device=engine.device)

    def draw(self, size: int, key: Tensor, stream: int) -> tuple[Tensor, Tensor, None]:
        return self.x, self.y, None

    def mutated(self) -> list[Tensor]:
        return []


class Step(Engine):
    """`step(x, y)` attacks, computes the loss and updates the weights. Made by `make_step`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        method: Method,
        options: EngineOptions,
        seed: int,
        check_inputs: bool,
    ) -> None:
        super().__init__(model, optimizer, method, options, seed)
        self._check_inputs = check_inputs
        self._inputs = functools.lru_cache(8)(functools.partial(_Inputs, self))
        self._probed: dict[torch.Size, tuple[torch.memory_format, int]] = {}

    def __call__(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Returns the step's metrics as scalars on the device. Accuracies are percentages."""
        check_types(x, y)
        shape = x.shape[1:]
        if shape not in self._probed:
            self._probed[shape] = probe(self.model, x[:2].to(self.device, self.dtype))
            self.method.check_classes(self._probed[shape][1])
            self.begin(tuple(shape))
        layout, classes = self._probed[shape]
        inputs = self._inputs(x.shape, layout)
        # The host's work comes before the check, so that it overlaps the previous step.
        take_step = self.prepare(inputs, len(x))
        if self._check_inputs:
            check_values(x, y, classes)
        inputs.x.copy_(x.detach())
        inputs.y.copy_(y)
        take_step()
        return self.metrics.last_step()


def make_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    method: str | type[Method] = "law",
    *,
    seed: int | None = None,
    check_inputs: bool = True,
    **options: Any,
) -> Step:
    """One whole adversarial training step, for your own loop: `metrics = step(x, y)`.

    `options` are the method's (eps, init, ...) and the engine's (precision, clip_norm, features, fuse, fp8,
    capture). Without `seed`, the attack's noise is seeded from PyTorch's generator.
    """
    cls = find_method(method)
    of_engine = option_types(EngineOptions)
    options = convert_all(options, option_types(cls) | of_engine)
    engine_options = EngineOptions(**{key: options.pop(key) for key in of_engine if key in options})
    seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
    return Step(model, optimizer, create_method(cls, **options), engine_options, seed, check_inputs)
