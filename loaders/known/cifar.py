"""CIFAR-10 and CIFAR-100, in the pickled and the binary batches that their authors publish."""

import operator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.files import MOST_TEXT_BYTES
from fastcore_at.loaders.folders.listed import lines_of
from fastcore_at.loaders.guards import damaged_unless, naming, read_file
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.kinds import KNOWN_SETS
from fastcore_at.loaders.known.pickles import as_text, read_pickled_dict
from fastcore_at.loaders.readers import Reader, named_splits
from fastcore_at.loaders.stacking import check_not_empty, stack_array

CIFAR10_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_IMAGE_BYTES = 3 * 32 * 32


class _Variant(NamedTuple):
    folders: tuple[str, str]
    batches: dict[str, list[str]]
    label_key: str
    label_bytes: int
    """At the start of a binary record. The last is the fine label."""


_VARIANTS = {
    "cifar10": _Variant(
        ("cifar-10-batches-py", "cifar-10-batches-bin"),
        {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
        "labels",
        1,
    ),
    "cifar100": _Variant(
        ("cifar-100-python", "cifar-100-binary"), {"train": ["train"], "test": ["test"]}, "fine_labels", 2
    ),
}


def find_cifar(kind: str, folder: Path) -> Reader | None:
    """The batches that `folder` holds, itself or in a folder of the published name."""
    variant = _VARIANTS[kind]
    for place in (*(folder / name for name in variant.folders), folder):
        # "train" and "test.bin" could be anybody's files, so they need CIFAR-100's folder name or class list.
        lists = (place / "meta", place / "fine_label_names.txt")
        if kind == "cifar100" and place.name not in variant.folders and not any(map(Path.is_file, lists)):
            continue
        for suffix in ("", ".bin"):
            files = {
                split: [place / f"{name}{suffix}" for name in names]
                for split, names in variant.batches.items()
            }
            present = {split: paths for split, paths in files.items() if any(map(Path.is_file, paths))}
            if present:
                return named_splits({split: partial(_read, kind, paths) for split, paths in present.items()})
    return None


def _read(kind: str, paths: list[Path], image_size: int | None) -> ImageSet:
    names = CIFAR10_NAMES if kind == "cifar10" else _fine_names(paths[0].parent)
    batches = [_read_batch(path, _VARIANTS[kind], names) for path in paths]
    images = np.concatenate([batch.images for batch in batches])
    labels = np.concatenate([batch.labels for batch in batches])
    return ImageSet(stack_array(images, image_size), labels, names, kind)


def _read_batch(path: Path, variant: _Variant, names: tuple[str, ...] | None) -> ImageSet:
    with naming(path), damaged_unless("a CIFAR batch"):
        if path.suffix == ".bin":
            records = np.frombuffer(read_file(path), np.uint8).reshape(-1, variant.label_bytes + _IMAGE_BYTES)
            planes, labels = records[:, variant.label_bytes :], records[:, variant.label_bytes - 1]
        else:
            batch = read_pickled_dict(read_file(path))
            planes, labels = batch["data"], batch[variant.label_key]
            # Lists within lists could unfold to any size.
            labels = labels if isinstance(labels, np.ndarray) else np.array([*map(operator.index, labels)])
        check_not_empty(len(planes))
        return ImageSet(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, names)


def _fine_names(folder: Path) -> tuple[str, ...] | None:
    meta, text = folder / "meta", folder / "fine_label_names.txt"
    if (path := next(filter(Path.is_file, (meta, text)), None)) is None:
        return None
    with naming(path), damaged_unless("CIFAR-100's list of classes"):
        content = read_file(path, MOST_TEXT_BYTES)
        names = read_pickled_dict(content)["fine_label_names"] if path == meta else lines_of(content)
        if len(names) != KNOWN_SETS["cifar100"].num_classes:
            raise InputError(f"it lists {len(names)} classes, not CIFAR-100's 100, one on each line")
        return tuple(map(as_text, names))
