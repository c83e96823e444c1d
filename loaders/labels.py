"""Checking labels for training, and splitting a set by them."""

import unicodedata
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.lazyset import Data, LazySet

Set = TypeVar("Set", bound=ImageSet | LazySet)

# A run of unused class numbers this long is never suspicious, however few classes there are.
_HARMLESS_GAP = 16


def check_labels(data: Data, name: str) -> None:
    """Refuse training labels that hold fewer than two classes, or that are plainly not class numbers."""
    present = np.unique(data.labels)
    if len(present) < 2:
        raise InputError(
            f"{name}: training needs at least two classes, but its only labels are {present.tolist()}"
        )
    if data.class_names is not None:
        return
    unused_below = present - np.append(0, present[:-1] + 1)
    strays = present[unused_below > max(_HARMLESS_GAP, len(present))]
    if len(strays):
        raise InputError(
            f"{name}: label {strays[0]} does not look like a class number. There are {len(present)} "
            f"different labels, but the model would need {data.num_classes} outputs. "
            "Number the classes from 0, and remove unlabelled samples."
        )


def stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """A permutation that opens with one sample of each class, and then keeps the classes in proportion."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    rank, class_size = rank_in_class(np.asarray(labels)[shuffled])
    # Each class is spread evenly over [0, 1]: Sainte-Laguë apportionment, with one seat guaranteed.
    position = np.where(rank == 0, 0, (rank + 0.5) / class_size)
    return shuffled[np.argsort(position, kind="stable")]


def hold_out(data: Set, count: int, seed: int) -> tuple[Set, Set]:
    """Split into (train, held). `held` is in stratified order, and `train` keeps every class.

    Groups are held out whole, so `held` may then be a little larger than `count`.
    """
    groups = np.arange(len(data)) if data.groups is None else data.groups
    _, first, group_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    order = stratified_order(data.labels[first], seed)
    rank, class_size = rank_in_class(data.labels[first][order])
    spare = order[rank < class_size - 1]
    if not 0 <= count <= sizes[spare].sum():
        raise InputError(
            f"cannot hold out {count} of {len(data)} samples: between 0 and {sizes[spare].sum()} can be "
            f"spared, because every class keeps one{'' if data.groups is None else ' group'} for training"
        )
    held = spare[sizes[spare].cumsum() - sizes[spare] < count]
    if data.groups is not None:
        members = np.flatnonzero(np.isin(group_of, held))
        held = members[stratified_order(data.labels[members], seed)]
    return cast(tuple[Set, Set], (data.take(np.delete(np.arange(len(data)), held)), data.take(held)))


def folded(name: str) -> str:
    """A name without the differences that file systems and people add: letter case, and NFC or NFD."""
    return unicodedata.normalize("NFC", name).casefold()


def renumbered(data: Data, class_names: tuple[str, ...]) -> Data:
    """The set with each class at the number that its name has in `class_names`."""
    assert data.class_names is not None
    exact = {name: number for number, name in enumerate(class_names)}
    loose = {folded(name): number for name, number in exact.items()}
    numbers = np.array([exact.get(name, loose.get(folded(name), -1)) for name in data.class_names])
    if (strangers := data.labels[numbers[data.labels] < 0]).size:
        raise InputError(f"its class {data.class_names[strangers[0]]!r} is not in the training data")
    return replace(data, labels=numbers[data.labels], class_names=class_names)


def rank_in_class(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sample, how many of its class come before it, and how many its class has in all."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    rank = np.empty(len(labels), np.int64)
    rank[np.argsort(classes, kind="stable")] = np.arange(len(labels)) - np.repeat(
        sizes.cumsum() - sizes, sizes
    )
    return rank, sizes[classes]
