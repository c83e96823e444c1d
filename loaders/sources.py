"""Decide what a source is, and hand it to its reader."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from torch.utils.data import Dataset

from fastcore_at.errors import InputError
from fastcore_at.loaders import cifar
from fastcore_at.loaders.beton.source import read_beton
from fastcore_at.loaders.digits import read_digits
from fastcore_at.loaders.guards import naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.in_memory import read_dataset, read_image_set, read_pair
from fastcore_at.loaders.npz import npz_has_split, read_npz

Source: TypeAlias = str | Path | Dataset | tuple[Any, Any] | ImageSet

SPLITS = ("train", "test")
BETON_SUFFIXES = (".beton", ".ffcv")
_BUILT_IN = {"cifar10": cifar.read_cifar10, "digits": read_digits}
_CHOICES = f"{', '.join(_BUILT_IN)}, a .beton, an .npz or a {cifar.FOLDER} folder"


class _Reader(NamedTuple):
    read: Callable[[str, int | None], ImageSet]
    has_split: Callable[[str], bool]


def read_source(source: Source, split: str = "train", *, image_size: int | None = None) -> ImageSet:
    """Read one split into memory. A source that holds one unnamed split returns it for either name.

    `image_size` resizes the short side and crops the centre to a square.
    """
    _check_split(split)
    if image_size is not None and (type(image_size) is not int or image_size < 1):
        raise InputError(f"image_size must be a whole number of pixels, at least 1, not {image_size!r}")
    with naming(source_name(source)):
        return _reader_for(source).read(split, image_size)


def has_split(source: Source, split: str) -> bool:
    """Whether the source holds this split, without reading it. An unnamed split counts as "train"."""
    _check_split(split)
    with naming(source_name(source)):
        return _reader_for(source).has_split(split)


def source_name(source: Source) -> str:
    if isinstance(source, str | Path):
        return str(source)
    return "the (x, y) pair" if _is_pair(source) else f"the {type(source).__name__}"


def _check_split(split: str) -> None:
    if split not in SPLITS:
        raise InputError(f"unknown split {split!r}: use {' or '.join(SPLITS)}")


def _is_pair(source: object) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2


def is_built_in(source: Any) -> bool:
    is_name = isinstance(source, str) or (isinstance(source, Path) and not source.exists())
    return is_name and str(source) in _BUILT_IN


def _reader_for(source: Any) -> _Reader:
    if is_built_in(source):
        return _Reader(_BUILT_IN[str(source)], lambda _: True)
    if isinstance(source, str | Path):
        return _reader_for_path(Path(source).expanduser())
    if isinstance(source, ImageSet):
        return _one_split(partial(read_image_set, source))
    if isinstance(source, Dataset):
        return _one_split(partial(read_dataset, source))
    if _is_pair(source):
        return _one_split(partial(read_pair, *source))
    raise InputError("not a data source. Pass a name, a path, a torch Dataset or an (x, y) pair.")


def _reader_for_path(path: Path) -> _Reader:
    if not path.exists():
        raise InputError(f"no such file or data set. A source is {_CHOICES}.")
    if folder := cifar.find_batches(path):
        return _Reader(partial(cifar.read_batches, folder), partial(cifar.batches_have_split, folder))
    if path.is_file() and path.suffix.lower() == ".npz":
        return _Reader(partial(read_npz, path), partial(npz_has_split, path))
    # NAME.beton.gz goes to the reader too, which says what to do with it.
    if path.is_file() and path.name.lower().removesuffix(".gz").endswith(BETON_SUFFIXES):
        return _one_split(partial(read_beton, path))
    raise InputError(f"not a kind of data that can be read. A source is {_CHOICES}.")


def _one_split(read: Callable[[int | None], ImageSet]) -> _Reader:
    return _Reader(lambda _, image_size: read(image_size), lambda split: split == "train")
