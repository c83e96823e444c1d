"""The known sets, and when a file's name may be believed to mean one."""

import re
from pathlib import Path
from typing import NamedTuple


class KnownSet(NamedTuple):
    name_pattern: str
    image_shape: tuple[int, int, int]  # H, W, C
    num_classes: int


# ffcv's own example writes cifar_train.beton, so a bare "cifar" counts and the class count decides.
KNOWN_SETS = {
    "cifar10": KnownSet(r"cifar([-_ ]?10|(?![-_ ]?100))", (32, 32, 3), 10),
    "cifar100": KnownSet(r"cifar([-_ ]?100|(?![-_ ]?10))", (32, 32, 3), 100),
    "tiny-imagenet": KnownSet(r"tiny[-_ ]?imagenet(200)?", (64, 64, 3), 200),
    "digits": KnownSet(r"digits", (8, 8, 1), 10),
}


def kind_from_name(path: Path, image_shape: tuple[int, ...] | None, num_classes: int) -> str | None:
    """The set that the file is named after, if the stored images and the classes fit it."""
    for kind, known in KNOWN_SETS.items():
        named = re.search(rf"(?<![a-z]){known.name_pattern}(?![a-z0-9])", path.stem.lower())
        if named and (image_shape, num_classes) == (known.image_shape, known.num_classes):
            return kind
    return None
