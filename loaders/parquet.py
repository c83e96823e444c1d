"""Parquet files of encoded images, as Hugging Face publishes CIFAR and others."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import check_count
from fastcore_at.loaders.decoding import decode
from fastcore_at.loaders.guards import check_fits_in_memory, damaged_unless, naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.kinds import kind_from_name
from fastcore_at.loaders.known.cifar import CIFAR10_NAMES
from fastcore_at.loaders.readers import Reader, named_splits
from fastcore_at.loaders.stacking import stack_blocks

_IMAGE_COLUMNS, _LABEL_COLUMNS = ("img", "image"), ("fine_label", "label", "labels")
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 256, 64 << 20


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
    files, labels, lists, count = [], [], [], 0
    for path in paths:
        with naming(path), damaged_unless("a parquet file"):
            files.append(file := _open(path))
            check_count(count := count + sum(group.num_rows for group in _groups(file)))
            image, label = (_column(file, names) for names in (_IMAGE_COLUMNS, _LABEL_COLUMNS))
            labels.append(_labels(file, label))
            lists.append(names := _class_names(file, label))
            if names != lists[0]:
                raise InputError(f"its class names are not those of {paths[0].name}")
    shapes = set()

    def blocks() -> Iterator[np.ndarray]:
        for path, file in zip(paths, files, strict=True):
            with naming(path), damaged_unless("a parquet file of images"):
                batches = file.iter_batches(_rows_at_once(file), columns=[image])
                for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                    with naming(f"{path}: row {row}"):
                        pixels = decode(cell["bytes"] or b"")
                    shapes.add(pixels.shape)
                    yield pixels[None]

    data = ImageSet(stack_blocks(blocks, count, image_size), np.concatenate(labels), names)
    shape = shapes.pop() if len(shapes) == 1 else None
    # The published files' names say nothing of their set, but CIFAR's columns do.
    if shape == (32, 32, 3) and (label == "fine_label" or names == CIFAR10_NAMES):
        return replace(data, kind="cifar100" if label == "fine_label" else "cifar10")
    path = paths[0].absolute()
    return replace(data, kind=kind_from_name((path, *path.parents[:2]), shape, data.num_classes))


def _open(path: Path) -> Any:
    try:
        from pyarrow import parquet  # type: ignore[import-untyped]
    except ImportError as error:
        raise InputError("reading it needs pyarrow: pip install 'fastcore-at[formats]'") from error
    file = parquet.ParquetFile(path, page_checksum_verification=True)
    check_fits_in_memory(_largest_group(file))
    return file


def _groups(file: Any) -> Iterator[Any]:
    return map(file.metadata.row_group, range(file.num_row_groups))


def _largest_group(file: Any) -> int:
    """In bytes, once it is decompressed."""
    return max([1, *(group.total_byte_size for group in _groups(file))])


def _rows_at_once(file: Any) -> int:
    """A value that repeats is stored once, so each row can be as large as its whole group."""
    return max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // _largest_group(file)))


def _labels(file: Any, column: str) -> np.ndarray:
    stored = str(file.schema_arrow.field(column).type)
    if not re.fullmatch(r"u?int\d+|bool|float|double", stored):
        raise InputError(f"its column {column!r} has type {stored}, but must hold class numbers")
    return file.read([column])[column].to_numpy()


def _column(file: Any, usual: tuple[str, ...]) -> str:
    present = file.schema_arrow.names
    if found := [name for name in usual if name in present]:
        return found[0]
    raise InputError(f"it has no column named {' or '.join(usual)}. It has: {', '.join(present)}")


def _class_names(file: Any, label: str) -> tuple[str, ...] | None:
    notes = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    names = notes.get("info", {}).get("features", {}).get(label, {}).get("names")
    return tuple(map(str, names)) if names else None
