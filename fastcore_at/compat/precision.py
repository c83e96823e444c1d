"""The one setting of the stand-ins, whose signatures have no room for it."""

from typing import Literal

from fastcore_at.options import convert

Precision = Literal["auto", "fp32"]

_chosen: Precision = "auto"


def set_precision(name: Precision) -> None:
    """With "fp32", every attack runs on the plain model. With "auto", in 16 bits if that model fuses."""
    global _chosen
    _chosen = convert("precision", name, Precision)


def get_precision() -> Precision:
    return _chosen
