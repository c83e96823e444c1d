"""Everything that a run needs to go on, as one file."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at.engine.capture import generator_states, restore_generators
from fastcore_at.engine.engine import Engine
from fastcore_at.loaders.resident import ResidentFeed
from fastcore_at.models.checkpoint import read_tensors, write_tensors


@dataclass
class Log:
    rows: list[dict[str, Any]] = field(default_factory=list)
    epoch_seconds: float = 0.0
    """Spent so far on the steps of the epoch in progress."""


@dataclass
class State:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    engine: Engine
    feed: ResidentFeed
    log: Log = field(default_factory=Log)

    def _in_place(self) -> dict[str, Tensor]:
        momentum = {
            f"momentum.{name}": self.optimizer.state[parameter]["momentum_buffer"]
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }
        return {**momentum, "feed.order": self.feed.order, "feed.cursor": self.feed.cursor}

    def save(self, path: Path) -> None:
        parts = {
            "model": self.model.state_dict(),
            "engine": self.engine.state_dict(),
            "generator": generator_states(self.engine.device),
        }
        tensors = {
            f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()
        }
        write_tensors(
            path, tensors | self._in_place(), {"log": asdict(self.log), "metrics": self.engine.metrics.names}
        )

    def restore(self, path: Path) -> None:
        tensors, facts = read_tensors(path)

        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}

        self.model.load_state_dict(part("model."))
        self.engine.load_state_dict(part("engine."))
        restore_generators(part("generator."), self.engine.device)
        for name, tensor in self._in_place().items():
            tensor.copy_(tensors[name])
        self.log, self.engine.metrics.names = Log(**facts["log"]), facts["metrics"]

    def is_finite(self) -> bool:
        tensors = (*self.model.state_dict().values(), *self.engine.averaged_tensors())
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
