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
    review: dict[str, Any] | None = None
    """The method's log of an epoch that has no row yet, so that a resumed run does not close it again."""


@dataclass
class State:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    engine: Engine
    feed: ResidentFeed
    log: Log = field(default_factory=Log)

    def _parameter_names(self) -> list[str]:
        """In the optimiser's order."""
        return [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]

    def save(self, path: Path) -> None:
        names, of_optimizer = self._parameter_names(), self.optimizer.state_dict()["state"]
        parts = {
            "model": self.model.state_dict(),
            "optimizer": {
                f"{key}.{names[n]}": value for n in of_optimizer for key, value in of_optimizer[n].items()
            },
            "engine": self.engine.state_dict(),
            "feed": {"order": self.feed.order, "cursor": self.feed.cursor},
            "generator": generator_states(self.engine.device),
        }
        tensors = {
            f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()
        }
        write_tensors(path, tensors, {"log": asdict(self.log), "metrics": self.engine.metrics.names})

    def restore(self, path: Path) -> None:
        tensors, facts = read_tensors(path)

        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}

        self.model.load_state_dict(part("model."))
        of_optimizer: dict[int, dict[str, Tensor]] = {}
        for label, tensor in part("optimizer.").items():
            key, _, name = label.partition(".")
            # Fused optimisers need their state laid out as its parameter is.
            like = self.model.get_parameter(name)
            laid_out = tensor if key == "step" else torch.empty_like(like).copy_(tensor)
            of_optimizer.setdefault(self._parameter_names().index(name), {})[key] = laid_out
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": of_optimizer})
        self.engine.load_state_dict(part("engine."))
        self.feed.order.copy_(tensors["feed.order"])
        self.feed.cursor.copy_(tensors["feed.cursor"])
        restore_generators(part("generator."), self.engine.device)
        self.log, self.engine.metrics.names = Log(**facts["log"]), facts["metrics"]

    def is_finite(self) -> bool:
        tensors = (*self.model.state_dict().values(), *self.engine.averaged_tensors())
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
