"""The gradient attacks and AutoAttack of torchattacks 3.5.1."""

from typing import NoReturn

from fastcore_at.compat.torchattacks.attack import Attack
from fastcore_at.compat.torchattacks.auto import APGD, APGDT, AutoAttack
from fastcore_at.compat.torchattacks.fixed_step import FFGSM, FGSM, PGD, PGDL2, RFGSM, TPGD

__all__ = ["APGD", "APGDT", "FFGSM", "FGSM", "PGD", "PGDL2", "RFGSM", "TPGD", "Attack", "AutoAttack"]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"{__name__} has no {name}, only {', '.join(__all__)}. Take the others from torchattacks itself."
    )
