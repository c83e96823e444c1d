"""Checking labels for training, and splitting a set by them."""

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.imageset import ImageSet

# A run of unused class numbers this long is never suspicious, however few classes there are.
_HARMLESS_GAP = 16


def check_labels(data: ImageSet, name: str) -> None:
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


def hold_out(data: ImageSet, count: int, seed: int) -> tuple[ImageSet, ImageSet]:
    """Split into (train, held). `held` is in stratified order, and `train` keeps every class."""
    order = stratified_order(data.labels, seed)
    rank, class_size = rank_in_class(data.labels[order])
    spare = order[rank < class_size - 1]
    if not 0 <= count <= len(spare):
        raise InputError(
            f"cannot hold out {count} of {len(data)} samples: between 0 and {len(spare)} can be spared, "
            "because every class keeps one for training"
        )
    held = spare[:count]
    return data.take(np.delete(np.arange(len(data)), held)), data.take(held)


def rank_in_class(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sample, how many of its class come before it, and how many its class has in all."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    rank = np.empty(len(labels), np.int64)
    rank[np.argsort(classes, kind="stable")] = np.arange(len(labels)) - np.repeat(
        sizes.cumsum() - sizes, sizes
    )
    return rank, sizes[classes]
