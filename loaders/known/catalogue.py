"""The sets that have a name: which layouts they come in, and where a copy is looked for."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.loaders.folders.classes import find_class_folders
from fastcore_at.loaders.folders.walk import subfolders
from fastcore_at.loaders.known.cifar import find_cifar
from fastcore_at.loaders.known.digits import read_digits
from fastcore_at.loaders.known.downloads import download
from fastcore_at.loaders.known.gtsrb import find_gtsrb
from fastcore_at.loaders.known.imagenet import find_imagenet
from fastcore_at.loaders.known.mnist import find_mnist
from fastcore_at.loaders.known.svhn import find_svhn
from fastcore_at.loaders.known.tiny_imagenet import find_tiny_imagenet
from fastcore_at.loaders.lazyset import Data
from fastcore_at.loaders.machine import cache_folder
from fastcore_at.loaders.parquet import find_parquet
from fastcore_at.loaders.readers import Reader

_LAYOUTS: dict[str, Callable[[Path], Reader | None]] = {
    "cifar10": partial(find_cifar, "cifar10"),
    "cifar100": partial(find_cifar, "cifar100"),
    "svhn": find_svhn,
    "mnist": find_mnist,
    "gtsrb": find_gtsrb,
    "tiny-imagenet": find_tiny_imagenet,
    "imagenet": find_imagenet,
}
_OTHER_NAMES = {"imagenet": ("imagenet1k", "ilsvrc2012"), "tiny-imagenet": ("tinyimagenet200",)}


def find_in_folder(folder: Path) -> Reader | None:
    """A published layout comes first, because its folders would also pass for classes."""
    found = {kind: reader for kind, find in _LAYOUTS.items() if (reader := find(folder))}
    if len(found) > 1:
        raise InputError(f"it holds {' and '.join(found)}. Name the folder of one of them.")
    return next(iter(found.values()), None) or find_parquet(folder) or find_class_folders(folder)


def open_named(kind: str, split: str, image_size: int | None) -> Data:
    """Open a copy that is already on this machine, else download one."""
    if kind == "digits":
        return read_digits(split, image_size)
    copies = (reader for reader in _copies(kind) if reader and reader.has_split(split))
    reader = next(copies, None) or _LAYOUTS[kind](download(kind))
    if reader is None:
        raise InputError(
            f"the copy in {cache_folder() / kind} is incomplete or still packed. "
            "Unpack it there, or delete it to download it again."
        )
    return reader.open(split, image_size)


def _copies(kind: str) -> Iterator[Reader | None]:
    for place in filter(Path.is_dir, (Path("data"), Path(), cache_folder())):
        yield _LAYOUTS[kind](place)
        for folder in subfolders(place):
            # Only the set's own name: a folder such as cifar10-c or imagenet-a holds other images.
            if _letters(folder.name) in (_letters(kind), *_OTHER_NAMES.get(kind, ())):
                yield find_in_folder(folder)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
