"""Which images train, which choose the best checkpoint, and which are the test set."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastcore_at.errors import InputError
from fastcore_at.loaders import Data, LazySet, Source, has_split, hold_out, open_source, stratified_order
from fastcore_at.loaders.folders.files import FileStore
from fastcore_at.loaders.guards import naming
from fastcore_at.loaders.labels import renumbered
from fastcore_at.loaders.sources import source_name
from fastcore_at.training.settings import Settings


@dataclass(frozen=True)
class Splits:
    train: Data
    validation: Data
    """In stratified order, so that any prefix is a fair sample."""
    validation_name: str
    held_out: int | None = None
    extra: Data | None = None
    """Further training images, which are never held out."""


def read_held(source: Source, image_size: int | None) -> Data:
    """The test split of a source, or its only split."""
    return open_source(source, "test" if has_split(source, "test") else "train", image_size=image_size)


def conform(
    data: Data, name: str, shape: tuple[int, ...], classes: int, class_names: tuple[str, ...]
) -> Data:
    """The set at the training data's size and class numbers, or why it cannot be brought to them."""
    # Pictures have whatever size they were taken at. An array of another size is more likely a mistake.
    pictures = isinstance(data, LazySet) and (isinstance(data.store, FileStore) or data.store.shape is None)
    if isinstance(data, LazySet) and pictures and data.shape != shape and shape[1] == shape[2]:
        data = data.resized(shape[1])
    if data.shape != shape:
        raise InputError(f"{name} has images of shape {data.shape}, but the training images have {shape}.")
    if data.class_names and class_names and data.class_names != class_names:
        with naming(name):
            data = renumbered(data, class_names)
    if data.labels.max() >= classes:
        raise InputError(f"{name} has label {data.labels.max()}, but the classes are 0 to {classes - 1}.")
    return data


def split(data: Data, fingerprint: str, sources: dict[str, Source], settings: Settings) -> Splits:
    """`sources` holds data, and val_data, test_data and extra_data where given."""
    size, others = settings.image_size or None, {}
    for key, source in sources.items():
        if key == "data" and not (settings.select_on == "test" and has_split(source, "test")):
            continue
        other = open_source(source, image_size=size) if key == "extra_data" else read_held(source, size)
        others[key] = conform(
            other, source_name(source), data.shape, data.num_classes, data.class_names or ()
        )
        if key != "extra_data" and others[key].fingerprint() == fingerprint:
            raise InputError(f"{key} holds the training images themselves, so its scores would flatter.")

    if (extra := others.pop("extra_data", None)) is not None:
        trained_on = extra.fingerprint()
        if leaked := [key for key, other in others.items() if other.fingerprint() == trained_on]:
            raise InputError(f"extra_data holds the images that {leaked[0]} scores, which would flatter.")
    if settings.select_on == "test":
        if (test := others.get("test_data", others.get("data"))) is None:
            raise InputError("select_on=test needs a test set. Give one with --test-data.")
        return Splits(data, in_stratified_order(test, settings.seed), "test", extra=extra)
    if "val_data" in others:
        return Splits(data, in_stratified_order(others["val_data"], settings.seed), "validation", extra=extra)
    if extra is not None and trained_on == fingerprint:
        raise InputError(
            "extra_data holds the training images themselves, so the hold-out would be trained on."
        )
    count = settings.hold_out or max(min(max(1000, 5 * data.num_classes), len(data) // 10), 1)
    train, held = hold_out(data, count, settings.seed)
    return Splits(train, held, "hold-out", count, extra)


def is_skewed(labels: np.ndarray) -> bool:
    """Whether the classes differ enough in size for plain accuracy to mislead."""
    sizes = np.unique(labels, return_counts=True)[1]
    return bool(sizes.max() > 1.5 * sizes.min())


def in_stratified_order(data: Data, seed: int) -> Data:
    return data.take(stratified_order(data.labels, seed))


def as_tensors(data: Data) -> tuple[Tensor, Tensor]:
    """Images in [0, 1], channels first, and labels. A lazy set is decoded, so take a part of a large one."""
    images = torch.from_numpy(data.load().images).permute(0, 3, 1, 2)
    return images / 255 if images.dtype == torch.uint8 else images, torch.from_numpy(data.labels)
