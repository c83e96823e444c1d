"""The input normalisations of published checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from fastcore_at.errors import InputError
from fastcore_at.models.modules import Normalized
from fastcore_at.options import Positive, convert, unknown

Numbers = str | float | Sequence[float]


@dataclass(frozen=True)
class Normalization:
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def around(self, model: nn.Module) -> nn.Module:
        """`model`, for images in [0, 1]."""
        if not self.mean:
            return model
        return Normalized(model, self.mean, self.std).to(next(model.parameters()).device)

    def suits(self, channels: int) -> bool:
        return len(self.mean) in (0, 1, channels)

    def __str__(self) -> str:
        named = (name for name, known in NORMALIZATIONS.items() if known == self)
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return next(named, f"mean {mean} and std {std}")


NORMALIZATIONS = {
    "none": Normalization(),
    "cifar10": Normalization((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar100": Normalization((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "svhn": Normalization((0.5,), (0.5,)),
    "engstrom": Normalization((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


def choose_normalization(name: str | None, mean: Numbers | None, std: Numbers | None) -> Normalization | None:
    """By name or by numbers. None if the user gave neither."""
    if mean is None and std is None:
        if name is None:
            return None
        if (key := convert("normalization", name, str).strip().lower()) not in NORMALIZATIONS:
            raise unknown("normalization", name, NORMALIZATIONS)
        return NORMALIZATIONS[key]
    if name is not None:
        raise InputError("Give a normalization by name, or mean and std, but not both.")
    means = () if mean is None else convert("mean", mean, tuple[float, ...])
    spreads = () if std is None else convert("std", std, tuple[Positive, ...])
    if not means or len(means) != len(spreads):
        raise InputError("mean and std go together, with one value each or one for each channel.")
    if max(means) > 1:
        raise InputError("mean and std are in the units of [0, 1] pixels. Divide them by 255.")
    return Normalization(means, spreads)
