"""The engine's own options, and what it is told of the run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from fastcore_at.methods import Method, create_method, find_method
from fastcore_at.options import Count, NonNegative, convert_all, option_types


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    clip_norm: NonNegative = 0.0
    features: str = ""
    fuse: bool = True
    fp8: bool = False
    capture: bool = True


@dataclass(frozen=True, kw_only=True)
class Extent:
    """For methods that keep state for each sample, or that follow the epochs."""

    samples: Count | None = None
    batches_per_epoch: Count | None = None
    epochs: Count | None = None

    def with_batches_of(self, size: int) -> "Extent":
        """With the length of an epoch worked out, if it can be and was not given."""
        if self.samples and not self.batches_per_epoch:
            return replace(self, batches_per_epoch=-(-self.samples // size))
        return self


def read_options(
    method: str | type[Method], seed: int | None, given: Mapping[str, Any]
) -> tuple[Method, EngineOptions, int, Extent]:
    """Sorts a caller's keywords by whom they are for."""
    cls = find_method(method)
    of_engine, of_extent = option_types(EngineOptions), option_types(Extent)
    options = convert_all(given, cls.option_types() | of_engine | of_extent)
    engine_options = EngineOptions(**{key: options.pop(key) for key in of_engine if key in options})
    extent = Extent(**{key: options.pop(key) for key in of_extent if key in options})
    seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
    return create_method(cls, **options), engine_options, seed, extent
