"""AutoAttack's reference code, as a careful user would run it.

That is with frozen weights, PyTorch's default TF32 convolutions, and the fastest layout and batch size.
"""

import copy
import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.timing import seconds
from fastcore_at.attacks import Threat
from fastcore_at.evaluation import reference
from fastcore_at.evaluation.names import STANDARD

_BATCH_SIZES = {"cpu": (16, 32, 64, 128, 250), "cuda": (250, 500, 1000, 2000)}
_LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


class Reference:
    def __init__(self, model: nn.Module, x: Tensor, batch_size: int | None) -> None:
        """`x` is all the images of the benchmark, on the model's device."""
        self._x, costs = x, {}
        sizes = {min(size, len(x)) for size in ([batch_size] if batch_size else _BATCH_SIZES[x.device.type])}
        models = {
            name: copy.deepcopy(model).requires_grad_(False).to(memory_format=layout)
            for name, layout in _LAYOUTS.items()
        }
        for layout, size in itertools.product(models, sorted(sizes)):
            try:
                costs[layout, size] = self._cost(models[layout], size)
            except RuntimeError:
                # Out of memory, or a model that takes one layout only.
                if not costs:
                    raise
        self.layout, self.batch_size = min(costs, key=costs.__getitem__)
        self._model = models[self.layout]

    def _cost(self, model: nn.Module, size: int) -> float:
        """Seconds an image for the suite's mix of passes: one gradient to three forwards."""

        def passes(x: Tensor) -> None:
            with torch.enable_grad():
                torch.autograd.grad(model(x).sum(), x)[0].sum().item()
            with torch.no_grad():
                for _ in range(3):
                    model(x).sum().item()

        action = functools.partial(passes, self._x[:size].clone().requires_grad_())
        return min(seconds(action, self._x.device) for _ in range(4)) / size

    def gain_from(self, had: int, would_have: int) -> float:
        """How much faster an image would go in the fuller batches of more survivors."""
        small, large = (min(max(count, 1), self.batch_size) for count in (had, would_have))
        return max(self._cost(self._model, small) / self._cost(self._model, large), 1) if large > small else 1

    def run(self, x: Tensor, y: Tensor, threat: Threat, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Each stage as it ends, with who survives by the reference's own verdict."""
        with torch.no_grad():
            logits = torch.cat([self._model(part) for part in x.split(self.batch_size)])
        alive = logits.argmax(1) == y
        yield "clean", alive.cpu().clone()
        for stage in STANDARD:
            left = alive.nonzero()[:, 0]
            # Even batches, since a short last one would cost nearly as much as a full one.
            for index in left.tensor_split(math.ceil(len(left) / self.batch_size)) if len(left) else ():
                found = reference.attack(
                    self._model, x[index], y[index], threat, seed, logits.shape[1], [stage]
                )
                alive[index] = (found == x[index]).flatten(1).all(1)
            yield stage, alive.cpu().clone()
