"""Parquet files of encoded images, as Hugging Face publishes CIFAR and others."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.decoding import decode
from fastcore_at.loaders.guards import damaged_unless, naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.kinds import kind_from_name
from fastcore_at.loaders.known.cifar import CIFAR10_NAMES
from fastcore_at.loaders.readers import Reader, format_library, named_splits
from fastcore_at.loaders.stacking import stack_blocks

_IMAGE_COLUMNS, _LABEL_COLUMNS = ("img", "image"), ("fine_label", "label", "labels")
_ROWS_AT_ONCE = 256


def find_parquet(folder: Path) -> Reader | None:
    """Files named SPLIT-00000-of-00001.parquet, in `folder` or in one folder of it."""
    files = sorted(folder.glob("*-of-*.parquet")) or sorted(folder.glob("[!.]*/*-of-*.parquet"))
    places = sorted({path.parent.name for path in files})
    if len(places) > 1:
        raise InputError(f"it holds parquet files in {' and '.join(places)}. Name one of those folders.")
    train, test, validation = (
        [path for path in files if path.name.startswith(f"{split}-")]
        for split in ("train", "test", "validation")
    )
    splits = {"train": train, "test": test or validation}
    return named_splits({split: partial(_read_shards, paths) for split, paths in splits.items() if paths})


def _read_shards(paths: list[Path], image_size: int | None) -> ImageSet:
    total = paths[0].stem.partition("-of-")[2].partition("-")[0]
    if total.isdecimal() and int(total) != len(paths):
        raise InputError(f"{paths[0].name} is one of {int(total)} files, but there are {len(paths)}")
    return read_parquet(paths, image_size)


def read_parquet(paths: list[Path], image_size: int | None) -> ImageSet:
    parquet, files, labels = format_library("pyarrow.parquet"), [], []
    for path in paths:
        with naming(path), damaged_unless("a parquet file"):
            files.append(file := parquet.ParquetFile(path))
            image, label = (_column(file, names) for names in (_IMAGE_COLUMNS, _LABEL_COLUMNS))
            labels.append(file.read([label])[label].to_numpy())
            names = _class_names(file, label)
    shapes = set()

    def blocks() -> Iterator[np.ndarray]:
        for path, file in zip(paths, files, strict=True):
            with naming(path), damaged_unless("a parquet file of images"):
                batches = file.iter_batches(_ROWS_AT_ONCE, columns=[image])
                for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                    with naming(f"{path}: row {row}"):
                        pixels = decode(cell["bytes"])
                    shapes.add(pixels.shape)
                    yield pixels[None]

    data = ImageSet(stack_blocks(blocks, sum(map(len, labels)), image_size), np.concatenate(labels), names)
    shape = shapes.pop() if len(shapes) == 1 else None
    # The published files' names say nothing of their set, but CIFAR's columns do.
    if shape == (32, 32, 3) and (label == "fine_label" or names == CIFAR10_NAMES):
        return replace(data, kind="cifar100" if label == "fine_label" else "cifar10")
    path = paths[0].absolute()
    kinds = (kind_from_name(place, shape, data.num_classes) for place in (path, *path.parents[:2]))
    return replace(data, kind=next(filter(None, kinds), None))


def _column(file: Any, usual: tuple[str, ...]) -> str:
    present = file.schema_arrow.names
    if found := [name for name in usual if name in present]:
        return found[0]
    raise InputError(f"it has no column named {' or '.join(usual)}. It has: {', '.join(present)}")


def _class_names(file: Any, label: str) -> tuple[str, ...] | None:
    notes = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    names = notes.get("info", {}).get("features", {}).get(label, {}).get("names")
    return tuple(map(str, names)) if names else None
