"""Which images train, which choose the best checkpoint, and which are the test set."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastcore_at.errors import InputError
from fastcore_at.loaders import ImageSet, Source, has_split, hold_out, read_source, stratified_order
from fastcore_at.loaders.sources import source_name
from fastcore_at.training.settings import Settings


@dataclass(frozen=True)
class Splits:
    train: ImageSet
    validation: ImageSet
    """In stratified order, so that any prefix is a fair sample."""
    validation_name: str
    held_out: int | None = None


def read_held(source: Source, image_size: int | None) -> ImageSet:
    """The test split of a source, or its only split."""
    return read_source(source, "test" if has_split(source, "test") else "train", image_size=image_size)


def check_fits(
    data: ImageSet, name: str, shape: tuple[int, ...], classes: int, class_names: tuple[str, ...]
) -> None:
    if data.shape != shape:
        raise InputError(f"{name} has images of shape {data.shape}, but the training images have {shape}.")
    if data.labels.max() >= classes:
        raise InputError(f"{name} has label {data.labels.max()}, but the classes are 0 to {classes - 1}.")
    if data.class_names and class_names and data.class_names != class_names:
        raise InputError(f"{name} names or orders its classes differently from the training data.")


def split(data: ImageSet, fingerprint: str, sources: dict[str, Source], settings: Settings) -> Splits:
    """`sources` holds data, and val_data and test_data where given."""
    held = {}
    for key, source in sources.items():
        wanted = key != "data" or (settings.select_on == "test" and has_split(source, "test"))
        if wanted:
            held[key] = other = read_held(source, settings.image_size or None)
            check_fits(other, source_name(source), data.shape, data.num_classes, data.class_names or ())
            if other.fingerprint() == fingerprint:
                raise InputError(f"{key} holds the training images themselves, so its scores would flatter.")

    if settings.select_on == "test":
        if (test := held.get("test_data", held.get("data"))) is None:
            raise InputError("select_on=test needs a test set. Give one with --test-data.")
        return Splits(data, in_stratified_order(test, settings.seed), "test")
    if "val_data" in held:
        return Splits(data, in_stratified_order(held["val_data"], settings.seed), "validation")
    count = settings.hold_out or max(min(max(1000, 5 * data.num_classes), len(data) // 10), 1)
    return Splits(*hold_out(data, count, settings.seed), "hold-out", count)


def in_stratified_order(data: ImageSet, seed: int) -> ImageSet:
    return data.take(stratified_order(data.labels, seed))


def as_tensors(data: ImageSet) -> tuple[Tensor, Tensor]:
    """Images in [0, 1], channels first, and labels."""
    images = torch.from_numpy(data.images).permute(0, 3, 1, 2)
    return images / 255 if images.dtype == torch.uint8 else images, torch.from_numpy(data.labels)
