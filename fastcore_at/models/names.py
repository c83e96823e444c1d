"""The names of models. The command line reads them before PyTorch is imported."""

import re

from fastcore_at.errors import InputError

BUILT_IN = (
    "resnet8",
    "resnet18",
    "resnet50",
    "resnet8-silu",
    "resnet18-silu",
    "preactresnet18",
    "preactresnet18-las",
    "preactresnet18-las-tiny",
    "preactresnet18-robustbench",
)
_MOST_DEPTH, _MOST_WEIGHTS = 1000, 2 * 10**9


def is_factory(name: str) -> bool:
    """Whether building `name` runs the user's own code."""
    return ":" in name and name.partition(":")[0] not in ("torchvision", "timm")


def wide_sizes(name: str) -> tuple[int, int] | None:
    """The depth and width of wrn-D-K. None for any other name."""
    if not (wide := re.fullmatch(r"wrn-([0-9]+)-([1-9][0-9]*)", name)):
        return None
    # As floats, which take any number of digits.
    depth, width = map(float, wide.groups())
    # For each six layers, two 3x3 convolutions in each group.
    weights = (depth - 4) / 6 * 2 * 9 * (16**2 + 32**2 + 64**2) * width * width
    if depth > _MOST_DEPTH or weights > _MOST_WEIGHTS:
        raise InputError(
            f"{name} is too large: the limits are {_MOST_DEPTH:,} layers and {_MOST_WEIGHTS:,} weights."
        )
    if depth < 10 or depth % 6 != 4:
        # Some code bases leave two layers out of the count.
        hint = f" A published {name} is wrn-{depth + 2:g}-{width:g}." if depth > 2 and depth % 6 == 2 else ""
        raise InputError(f"A wide ResNet's depth is 6n + 4 (10, 16, 22, 28, 34, ...), not {depth:g}.{hint}")
    return int(depth), int(width)


def check_model_name(name: str) -> None:
    """What follows a colon is checked only when the model is built."""
    if name not in BUILT_IN and ":" not in name and not wide_sizes(name):
        choices = ", ".join([*BUILT_IN, "wrn-D-K", "torchvision:NAME", "timm:NAME"])
        raise InputError(f"Unknown model {name!r}. Use {choices} or MODULE:FACTORY, such as my_model:make.")
