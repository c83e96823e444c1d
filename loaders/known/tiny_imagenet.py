"""Tiny ImageNet. Its validation images are the test split, because its test images have no labels."""

from functools import partial
from pathlib import Path

from fastcore_at.loaders.folders.classes import Classes, open_split
from fastcore_at.loaders.folders.listed import open_listed, read_rows
from fastcore_at.loaders.folders.walk import has_images
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.readers import Reader, named_splits

_KIND = "tiny-imagenet"


def find_tiny_imagenet(folder: Path) -> Reader | None:
    for root in (folder / "tiny-imagenet-200", folder):
        train, val = root / "train", root / "val"
        if train.is_dir() and (val / "val_annotations.txt").is_file():
            return named_splits(
                {
                    "train": partial(open_split, train, [train], kind=_KIND),
                    "test": partial(_open_val, val, train),
                }
            )
    return None


def _open_val(val: Path, train: Path, image_size: int | None) -> LazySet:
    images, table = val / "images", val / "val_annotations.txt"
    if not (images.is_dir() and has_images(images)):
        # Many people have sorted it into class folders, for torchvision.
        return open_split(val, [train, val], image_size, _KIND)
    rows = ((file, name) for file, name, *_ in read_rows(table))
    return open_listed(images, table, rows, Classes([train]).names, image_size, _KIND)
