"""Everything that a run needs to go on, as one file."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at.engine.engine import Engine
from fastcore_at.engine.trials import generator_states, restore_generators
from fastcore_at.errors import InputError, is_out_of_memory
from fastcore_at.files import require
from fastcore_at.models.checkpoint import read_tensors, write_tensors
from fastcore_at.training.folder import checked_rows, differences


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
    total_steps: int
    config: dict[str, Any]
    """A copy of config.toml, from which that can be restored."""
    defaults: dict[str, Any]
    """For the settings that an older copy lacks."""
    log: Log = field(default_factory=Log)

    def _parameter_names(self) -> list[str]:
        """In the optimiser's order."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return [names[parameter] for group in self.optimizer.param_groups for parameter in group["params"]]

    def save(self, path: Path) -> None:
        """All ranks call this, and rank 0 writes."""
        engine, ranks = self.engine, self.engine.ranks
        own = {name: ranks.rows(tensor) for name, tensor in engine.own_state().items()}
        generators = ranks.each(generator_states(engine.device))
        names, of_optimizer = self._parameter_names(), self.optimizer.state_dict()["state"]
        parts = {
            "model": self.model.state_dict(),
            "optimizer": {
                f"{key}.{names[n]}": value for n in of_optimizer for key, value in of_optimizer[n].items()
            },
            "engine": engine.state_dict() | own,
            **{_generator_part(rank): states for rank, states in enumerate(generators)},
        }
        tensors = {
            f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()
        }
        facts = {"log": asdict(self.log), "metrics": engine.metrics.names, "total_steps": self.total_steps}
        ranks.lead(lambda: write_tensors(path, tensors, facts | {"config": self.config}))

    def restore(self, path: Path) -> None:
        """Rank 0 reads, so the others need not see the folder. They may be more or fewer than saved it."""
        ranks = self.engine.ranks
        tensors, facts = ranks.lead(lambda: read_tensors(path))
        if facts.get("total_steps", self.total_steps) != self.total_steps:
            raise InputError(
                f"On {ranks.world} ranks the run would have {self.total_steps} steps, not its "
                f"{facts['total_steps']}. Resume it on as many ranks as it began on."
            )
        try:
            if differences(facts.get("config", self.config), self.config, self.defaults):
                raise ValueError("its settings differ")
            self._take(tensors, facts)
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{path} is not the state of this run. Put back the right file, or delete it to start again."
            ) from error

    def _take(self, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        ranks = self.engine.ranks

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
        saved = part("engine.")
        own = {name: saved[name].chunk(ranks.world)[ranks.rank] for name in self.engine.own_state()}
        self.engine.load_state_dict(saved | own)
        if generators := part(_generator_part(ranks.rank) + "."):
            restore_generators(generators, self.engine.device)
        self.log, self.engine.metrics.names = Log(**facts["log"]), facts["metrics"]
        require(self.log, Log)
        require(self.engine.metrics.names, list[str])
        for row in checked_rows(self.log.rows):
            require(row, {"step": int, "collapsed": bool})
        if not (0 < self.engine.steps <= self.total_steps and {"loss", "accuracy"} <= set(facts["metrics"])):
            raise ValueError("it is of no step of the run")

    def is_finite(self) -> bool:
        tensors = (*self.model.state_dict().values(), *self.engine.averaged_tensors())
        finite = bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
        return all(self.engine.ranks.each(finite))


def _generator_part(rank: int) -> str:
    return f"generator_{rank}" if rank else "generator"
