"""AutoAugment's CIFAR-10 policy (Cubuk et al., 2019), as integer tables on the device.

All that does not depend on the image is worked out here, once, so no device has to round it.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

# An operation is its name, its chance in tenths and its magnitude from 0 to 9.
Operation = tuple[str, int, int]
Policy = tuple[tuple[Operation, Operation], ...]

CIFAR10: Policy = (
    (("Invert", 1, 0), ("Contrast", 2, 6)),
    (("Rotate", 7, 2), ("TranslateX", 3, 9)),
    (("Sharpness", 8, 1), ("Sharpness", 9, 3)),
    (("ShearY", 5, 8), ("TranslateY", 7, 9)),
    (("AutoContrast", 5, 0), ("Equalize", 9, 0)),
    (("ShearY", 2, 7), ("Posterize", 3, 7)),
    (("Color", 4, 3), ("Brightness", 6, 7)),
    (("Sharpness", 3, 9), ("Brightness", 7, 9)),
    (("Equalize", 6, 0), ("Equalize", 5, 0)),
    (("Contrast", 6, 7), ("Sharpness", 6, 5)),
    (("Color", 7, 7), ("TranslateX", 5, 8)),
    (("Equalize", 3, 0), ("AutoContrast", 4, 0)),
    (("TranslateY", 4, 3), ("Sharpness", 2, 6)),
    (("Brightness", 9, 6), ("Color", 2, 8)),
    (("Solarize", 5, 2), ("Invert", 0, 0)),
    (("Equalize", 2, 0), ("AutoContrast", 6, 0)),
    (("Equalize", 2, 0), ("Equalize", 6, 0)),
    (("Color", 9, 9), ("Equalize", 6, 0)),
    (("AutoContrast", 8, 0), ("Solarize", 2, 8)),
    (("Brightness", 1, 3), ("Color", 7, 0)),
    (("Solarize", 4, 5), ("AutoContrast", 9, 0)),
    (("TranslateY", 9, 9), ("TranslateY", 7, 9)),
    (("AutoContrast", 9, 0), ("Solarize", 8, 3)),
    (("Equalize", 8, 0), ("Invert", 1, 0)),
    (("TranslateY", 7, 9), ("AutoContrast", 9, 0)),
)

# The equally likely outcomes of an operation: ten tenths of chance, each with either sign.
OUTCOMES = tl.constexpr(20)

# The kinds of step. The tables say all about a FIXED one; the others depend on the image.
FIXED, COLOR, SHARPNESS, CONTRAST, AUTOCONTRAST, EQUALIZE = map(tl.constexpr, range(6))

_KINDS = {
    "Color": COLOR,
    "Sharpness": SHARPNESS,
    "Contrast": CONTRAST,
    "AutoContrast": AUTOCONTRAST,
    "Equalize": EQUALIZE,
}
_CURVES = ("Invert", "Solarize", "Posterize", "Brightness")
_MOVES = ("Rotate", "ShearY", "TranslateX", "TranslateY")
_IDENTITY = ("Identity", 0)


class Tables(NamedTuple):
    """All int32. A step is its kind, its signed magnitude, its row of `curves` and its row of `moves`."""

    steps: Tensor  # sub-policy x stage x outcome x 4
    curves: Tensor  # what each of the 256 levels becomes
    moves: Tensor  # the pixel that each pixel is read from; one past the last stands for the fill


# Never evicted: a captured graph keeps the addresses.
@functools.cache
def tabulate(policy: Policy, height: int, width: int, device: torch.device) -> Tables:
    curves, moves = {_IDENTITY: 0}, {_IDENTITY: 0}

    def step(operation: Operation, outcome: int) -> tuple[int, int, int, int]:
        name, chance, magnitude = operation
        if outcome // 2 >= chance:
            return FIXED.value, 0, 0, 0
        signed = magnitude if outcome % 2 else -magnitude
        curve = curves.setdefault((name, signed), len(curves)) if name in _CURVES else 0
        move = moves.setdefault((name, signed), len(moves)) if name in _MOVES else 0
        return _KINDS.get(name, FIXED).value, signed, curve, move

    steps = [[[step(operation, i) for i in range(OUTCOMES.value)] for operation in pair] for pair in policy]
    with torch.device("cpu"):
        tables = (
            torch.tensor(steps),
            torch.stack([_curve(*curve) for curve in curves]),
            torch.stack([_move(*move, height, width) for move in moves]),
        )
    return Tables(*(table.to(device, torch.int32) for table in tables))


def _curve(name: str, magnitude: int) -> Tensor:
    level = torch.arange(256)
    if name == "Invert":
        return 255 - level
    if name == "Solarize":
        return torch.where(9 * level >= 255 * (9 - abs(magnitude)), 255 - level, level)
    if name == "Posterize":
        return level & -(1 << round(4 * abs(magnitude) / 9))
    if name == "Brightness":
        return (level * (10 + magnitude) // 10).clamp(max=255)
    return level


def _move(name: str, magnitude: int, height: int, width: int) -> Tensor:
    row, column = torch.cartesian_prod(torch.arange(height), torch.arange(width)).double().T
    strength = magnitude / 9
    if name == "TranslateX":
        column = column - int(strength * width * 150 / 331)
    elif name == "TranslateY":
        row = row - int(strength * height * 150 / 331)
    elif name == "ShearY":
        row = row + 0.3 * strength * (column + 0.5)
    elif name == "Rotate":
        angle = math.radians(30 * strength)
        middle_row, middle_column = (height - 1) / 2, (width - 1) / 2
        down, right = row - middle_row, column - middle_column
        row = middle_row + down * math.cos(angle) + right * math.sin(angle)
        column = middle_column + right * math.cos(angle) - down * math.sin(angle)
    row, column = row.round().long(), column.round().long()
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return torch.where(inside, row * width + column, height * width)
