"""Decide what a source is, and hand it to its reader."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_array, channels_last, is_tensor
from fastcore_at.loaders.beton.source import open_beton
from fastcore_at.loaders.guards import naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.kinds import KNOWN_SETS
from fastcore_at.loaders.known.catalogue import find_in_folder, open_named
from fastcore_at.loaders.known.svhn import read_svhn
from fastcore_at.loaders.lazyset import Data, LazySet
from fastcore_at.loaders.npz import npz_reader
from fastcore_at.loaders.parquet import read_parquet
from fastcore_at.loaders.readers import Reader, one_split
from fastcore_at.loaders.stacking import stack_array


class Indexable(Protocol):
    """A torch Dataset, in words that need no import of PyTorch."""

    def __getitem__(self, index: Any, /) -> Any: ...


Source: TypeAlias = str | Path | Indexable | tuple[Any, Any] | ImageSet | LazySet

SPLITS = ("train", "test")
BETON_SUFFIXES = (".beton", ".ffcv")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_CHOICES = (
    f"{', '.join(KNOWN_SETS)}, the folder of such a set, a folder with a subfolder of images for each class, "
    "or a .beton, .npz or .parquet file"
)


def open_source(source: Source, split: str = "train", *, image_size: int | None = None) -> Data:
    """One split, whose images may stay on disk. A source with one unnamed split gives it for either name.

    `image_size` resizes the short side and crops the centre to a square.
    """
    _check_split(split)
    check_size("image_size", image_size)
    with naming(source_name(source)):
        return _reader_for(source).open(split, image_size)


def read_source(source: Source, split: str = "train", *, image_size: int | None = None) -> ImageSet:
    """`open_source`, decoded into memory."""
    data = open_source(source, split, image_size=image_size)
    with naming(source_name(source)):
        return data.load()


def has_split(source: Source, split: str) -> bool:
    """Whether the source holds this split, without reading it. An unnamed split counts as "train"."""
    _check_split(split)
    with naming(source_name(source)):
        return _reader_for(source).has_split(split)


def source_name(source: Source) -> str:
    if isinstance(source, str | Path):
        return str(source)
    return "the (x, y) pair" if _is_pair(source) else f"the {type(source).__name__}"


def is_built_in(source: Any) -> bool:
    """Whether it is a known set's name. A folder of that name here wins, if it holds data."""
    if not isinstance(source, str | Path) or str(source) not in KNOWN_SETS:
        return False
    return not (Path(source).is_dir() and find_in_folder(Path(source)))


def check_size(key: str, pixels: int | None) -> None:
    if pixels is not None and (type(pixels) is not int or pixels < 1):
        raise InputError(f"{key} must be a whole number of pixels, at least 1, not {pixels!r}")


def _check_split(split: str) -> None:
    if split not in SPLITS:
        raise InputError(f"unknown split {split!r}: use {' or '.join(SPLITS)}")


def _is_pair(source: object) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2


def _reader_for(source: Any) -> Reader:
    if is_built_in(source):
        return Reader(partial(open_named, str(source)), lambda _: True)
    if isinstance(source, str | Path):
        return _reader_for_path(Path(source).expanduser())
    if isinstance(source, ImageSet):
        return one_split(lambda image_size: replace(source, images=stack_array(source.images, image_size)))
    if isinstance(source, LazySet):
        return one_split(lambda image_size: source.resized(image_size) if image_size else source)
    if _is_pair(source):
        return one_split(partial(_read_pair, *source))
    from fastcore_at.loaders.datasets import Dataset, open_dataset

    if isinstance(source, Dataset):
        return one_split(partial(open_dataset, source))
    raise InputError("not a data source. Pass a name, a path, a torch Dataset or an (x, y) pair.")


def _read_pair(images: Any, labels: Any, image_size: int | None) -> ImageSet:
    pixels = channels_last(as_array(images), from_torch=is_tensor(images))
    return ImageSet(stack_array(pixels, image_size), labels)


def _reader_for_path(path: Path) -> Reader:
    name = path.name.lower()
    if not path.exists():
        raise InputError(f"no such file or data set. A source is {_CHOICES}.")
    if path.is_dir():
        if reader := find_in_folder(path):
            return reader
    elif not path.is_file():
        raise InputError("it is a pipe or a device, not a file")
    elif name.endswith(".npz"):
        return npz_reader(path)
    # NAME.beton.gz goes to the reader too, which says what to do with it.
    elif name.removesuffix(".gz").endswith(BETON_SUFFIXES):
        return one_split(partial(open_beton, path))
    elif name.endswith(".parquet"):
        return one_split(partial(read_parquet, [path]))
    elif name.endswith("_32x32.mat"):
        return one_split(partial(read_svhn, path))
    elif name.endswith(_ARCHIVE_SUFFIXES):
        raise InputError("it is an archive. Unpack it, and name the folder.")
    raise InputError(f"not a kind of data that can be read. A source is {_CHOICES}.")
