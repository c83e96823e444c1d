"""The settings of an evaluation, checked and with their defaults."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastcore_at.attacks import DEFAULT_EPS, Threat
from fastcore_at.errors import InputError
from fastcore_at.kernels.perturb import Norm
from fastcore_at.options import Count, NonNegative, Rule, Whole, convert_all, option_types

Precision = Literal["auto", "fp32", "fp16", "bf16"]
Restarts = Annotated[int, Rule(lambda value: 1 <= value <= 10_000, "at least 1 and at most 10,000")]


@dataclass(frozen=True)
class Protocol:
    """How scores were obtained."""

    eps: NonNegative
    step_size: NonNegative
    norm: Norm = "linf"
    restarts: Restarts = 1
    seed: Whole = 0
    batch_size: Count | None = None
    precision: Precision = "auto"
    """Of the search. "fp32" is the plain model, on which every score is taken."""


def read_protocol(given: dict[str, Any], values: int) -> Protocol:
    """From a user's options, for images of so many `values`. None stands for the default."""
    chosen = convert_all({key: given[key] for key in given if given[key] is not None}, option_types(Protocol))
    eps = chosen.setdefault("eps", DEFAULT_EPS[chosen.get("norm", "linf")])
    protocol = Protocol(**{"step_size": eps / 4, **chosen})
    Threat(eps, protocol.norm).check_size(values)
    if protocol.norm == "linf" and protocol.step_size >= 1:
        raise InputError(
            f"step_size is in the units of [0, 1] pixels. Did you mean {protocol.step_size:g}/255?"
        )
    return protocol
