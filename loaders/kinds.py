"""The known sets, and when a file's name may be believed to mean one."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class KnownSet(NamedTuple):
    name_pattern: str
    image_shape: tuple[int, int, int] | None
    """H, W and C, or None for a set that ships in mixed sizes."""
    num_classes: int
    image_size: int | None = None
    """The side that such a set is usually brought to."""
    crop_share: float = 1.0


# ffcv's own example writes cifar_train.beton, so a bare "cifar" counts and the class count decides.
KNOWN_SETS = {
    "cifar10": KnownSet(r"cifar([-_ ]?10|(?![-_ ]?100))", (32, 32, 3), 10),
    "cifar100": KnownSet(r"cifar([-_ ]?100|(?![-_ ]?10))", (32, 32, 3), 100),
    "tiny-imagenet": KnownSet(r"tiny[-_ ]?imagenet(200)?", (64, 64, 3), 200),
    "svhn": KnownSet(r"svhn", (32, 32, 3), 10),
    # Fashion-MNIST has the same shape, but an eps of 0.3 is not its own.
    "mnist": KnownSet(r"(?<!fashion[-_ ])(?<!kuzushiji[-_ ])mnist", (28, 28, 1), 10),
    "gtsrb": KnownSet(r"gtsrb", None, 43, image_size=32),
    "imagenet": KnownSet(
        r"(?<!tiny[-_ ])(imagenet([-_ ]?1k)?|ilsvrc(2012)?)", None, 1000, 224, crop_share=224 / 256
    ),
    "digits": KnownSet(r"digits", (8, 8, 1), 10),
}


def kind_from_name(
    paths: Iterable[Path], image_shape: tuple[int, ...] | None, num_classes: int
) -> str | None:
    """The set that a file or its folder is named after, if the stored images and the classes fit it."""
    for path, kind in itertools.product(paths, KNOWN_SETS):
        if _is_named_after(kind, path) and _fits(kind, image_shape, num_classes):
            return kind
    return None


def _is_named_after(kind: str, path: Path) -> bool:
    return bool(re.search(rf"(?<![a-z]){KNOWN_SETS[kind].name_pattern}(?![a-z0-9])", path.stem.lower()))


def _fits(kind: str, image_shape: tuple[int, ...] | None, num_classes: int) -> bool:
    """`image_shape` is None for mixed sizes. A set that ships so may be stored at its usual size or more."""
    known = KNOWN_SETS[kind]
    if known.image_size is not None:
        shape_fits = image_shape is None or min(image_shape[:2]) >= known.image_size
    else:
        shape_fits = image_shape == known.image_shape
    return shape_fits and num_classes == known.num_classes
