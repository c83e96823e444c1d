"""The engine inside a user's own training loop."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastcore_at.engine.averaging import is_warm
from fastcore_at.engine.engine import Engine, Feed
from fastcore_at.engine.inputs import check_index, check_types, check_values, form_of, unwrapped
from fastcore_at.engine.layout import fastest_layout
from fastcore_at.engine.options import read_options
from fastcore_at.engine.ranks import Ranks
from fastcore_at.errors import InputError
from fastcore_at.loaders.training_feed import Drawn
from fastcore_at.methods import Method


class _Inputs:
    """Fixed tensors that each batch of one shape is copied into."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        shape: torch.Size,
        layout: torch.memory_format,
        indexed: bool,
    ) -> None:
        x = torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
        y = torch.empty(shape[0], dtype=torch.int64, device=device)
        self.held = Drawn(x, y, torch.empty_like(y) if indexed else None)

    def draw(self, size: int, key: Tensor, advance: int | Tensor) -> Drawn:
        return self.held

    def mutated(self) -> list[Tensor]:
        return []


class Step(Engine):
    """`step(x, y)` attacks, computes the loss and updates the weights. Made by `make_step`."""

    def __init__(self, *args: Any, check_inputs: bool) -> None:
        super().__init__(*args)
        self._check_inputs = check_inputs
        self._inputs = functools.lru_cache(8)(functools.partial(_Inputs, self.device, self.dtype))
        self._forms: dict[Hashable, tuple[torch.memory_format, int]] = {}

    def __call__(self, x: Tensor, y: Tensor, index: Tensor | None = None) -> dict[str, Tensor]:
        """Returns the step's metrics as scalars on the device. Accuracies are percentages.

        `index` gives each sample's place in the training set, for methods that keep state for each.
        """
        check_types(x, y)
        if (form := form_of(self.model, x)) not in self._forms:
            sample = x[:2].detach().to(self.device, self.dtype)
            classes = self.begin(sample, len(x))
            if not self._forms:
                self.extent = self.extent.with_batches_of(sum(self.ranks.each(len(x))))
            self._forms[form] = fastest_layout(self.model, sample), classes
        layout, self.classes = self._forms[form]
        inputs = self._inputs(x.shape, layout, index is not None)
        # The host's work comes before the check, so that it overlaps the previous step.
        take_step = self.prepare(inputs, len(x))
        if self._check_inputs:
            check_values(x, y, self.classes)
            check_index(index, len(x), self.extent.samples)
        for held, given in zip(inputs.held, (x, y, index), strict=False):
            if isinstance(held, Tensor) and given is not None:
                held.copy_(given.detach())
        take_step()
        for _ in range(self.method.updates_per_batch() - 1):
            self.prepare(inputs, len(x))()
        return self.metrics.last_step()

    def _key_for(self, feed: Feed, size: int, name: str) -> tuple[object, ...]:
        """A user's ranks may differ in their batch's size, or change their model at different times."""
        key, ranks = super()._key_for(feed, size, name), self.ranks
        if not ranks.joined:
            return key
        told = [0] * (2 * ranks.world)
        told[ranks.rank :: ranks.world] = size, abs(hash(key)) >> 1
        told = ranks.most(*told)
        ranks.sizes = told[: ranks.world]
        return *key, *told

    def final_state_dict(self) -> dict[str, Tensor]:
        """The weights to keep: the average once it has warmed up, and until then a copy of the live ones."""
        if is_warm(self.method, int(self.average_updates)):
            return self.averaged_state_dict()
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def close_epoch(self, held_out: Iterable[tuple[Tensor, Tensor]] = ()) -> dict[str, Any]:
        """Call after each epoch, with batches (x, y) that are not trained on. Returns the method's log.

        `cat` changes its lesson here, and LAS reports its strategies.
        """
        if not ((classes := self.classes) and int(self.metrics.samples)):
            raise InputError("No step has been taken in this epoch.")

        def checked() -> Iterator[tuple[Tensor, Tensor]]:
            for x, y in held_out:
                check_types(x, y)
                check_values(x, y, classes)
                yield x, y

        log = self.review(checked())
        self.metrics.reset()
        return log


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

    `options` are the method's (eps, init, ...), the engine's (precision, clip_norm, features, fuse, fp8,
    capture) and facts of the run that some methods need (samples, epochs, batches_per_epoch).
    With a DistributedDataParallel model, all its ranks take each step together.
    Without `seed`, the attack's noise is seeded from PyTorch's generator.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"make_step takes a model and then its optimiser, not a {type(optimizer).__name__}.")
    parts = read_options(method, seed, options)
    ranks = Ranks(model.process_group if isinstance(model, DistributedDataParallel) else None)
    return Step(unwrapped(model), optimizer, *parts, ranks, check_inputs=check_inputs)
