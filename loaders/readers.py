"""What a recognised source offers, before any of it is read."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fastcore_at.errors import InputError
from fastcore_at.loaders.lazyset import Data

Opener = Callable[[int | None], Data]
"""Opens one split at an image size."""


class Reader(NamedTuple):
    open: Callable[[str, int | None], Data]
    has_split: Callable[[str], bool]


def named_splits(openers: Mapping[str, Opener]) -> Reader | None:
    """None if there are no splits, so that a layout that found nothing passes the folder on."""

    def open_split(split: str, image_size: int | None) -> Data:
        if split not in openers:
            raise InputError(f"it has no {split} split")
        return openers[split](image_size)

    return Reader(open_split, openers.__contains__) if openers else None


def one_split(opener: Opener) -> Reader:
    return Reader(lambda _, image_size: opener(image_size), lambda split: split == "train")
