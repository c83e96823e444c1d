"""The engine's own options, and what it is told of the run."""

from dataclasses import dataclass
from typing import Literal

from fastcore_at.options import Count, NonNegative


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
