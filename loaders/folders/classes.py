"""Folders with one subfolder for each class, alone or inside train and test folders."""

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.loaders.folders.files import FileStore, open_files
from fastcore_at.loaders.folders.walk import (
    has_images,
    images_in,
    images_under,
    sorting_key,
    subfolder,
    subfolders,
)
from fastcore_at.loaders.kinds import KNOWN_SETS, kind_from_name
from fastcore_at.loaders.labels import folded
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.readers import Reader, named_splits, one_split

_SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
WORDNET_ID = re.compile(r"n\d{8}")


class Classes:
    """The classes of some splits together, so that one which a split lacks keeps its number."""

    def __init__(self, splits: Sequence[Path]) -> None:
        self._folders = {split: class_folders(split) for split in splits}
        spellings = [{_name(folder) for folder in folders} for folders in self._folders.values()]
        # "Cat" and "cat" are one class, unless a split has both, as a set of letters does.
        self._cased = {key for names in spellings for key, n in Counter(map(folded, names)).items() if n > 1}
        by_key = {self._key(name): name for names in reversed(spellings) for name in names}
        numeric = all(key.isdecimal() for key in by_key)
        keys = sorted(by_key, key=lambda key: (int(key) if numeric else 0, folded(key), key))
        self.names = tuple(by_key[key] for key in keys)
        self._numbers = {key: number for number, key in enumerate(keys)}

    def files(self, split: Path) -> tuple[list[str], list[int]]:
        """A split's images and their labels, class by class."""
        members: list[list[str]] = [[] for _ in self.names]
        for folder in self._folders[split]:
            members[self._numbers[self._key(_name(folder))]] += images_under(folder)
        paths = [path for own in members for path in sorted(own, key=sorting_key)]
        return paths, [label for label, own in enumerate(members) for _ in own]

    def _key(self, name: str) -> str:
        return name if folded(name) in self._cased else folded(name)


def class_folders(split: Path) -> list[Path]:
    return [folder for folder in subfolders(split) if has_images(folder)]


def find_class_folders(root: Path) -> Reader | None:
    inner = class_folders(root)
    # An archive often unpacks into a folder of its own name.
    for place in (root, *inner) if len(inner) == 1 else (root,):
        if splits := _split_folders(place):
            folders = list(splits.values())
            return named_splits({split: partial(open_split, path, folders) for split, path in splits.items()})
    return one_split(partial(_open_unsplit, root)) if inner else None


def open_split(
    split: Path, splits: Sequence[Path], image_size: int | None, kind: str | None = None
) -> LazySet:
    """`splits` are all the folders whose classes count, the training one first."""
    classes = Classes(splits)
    paths, labels = classes.files(split)
    if loose := sorted(images_in(split)):
        warnings.warn(f"Left out {len(loose)} images that are in no class's folder: {loose[0]}", stacklevel=1)
    if split == splits[0] and (unseen := sorted(set(range(len(classes.names))) - set(labels))):
        names = ", ".join(classes.names[label] for label in unseen)
        warnings.warn(
            f"{split} has no images of these classes, so they cannot be learned: {names}", stacklevel=1
        )
    return open_files(
        paths, labels, classes.names, image_size, lambda store: kind or _kind(split, classes.names, store)
    )


def _open_unsplit(root: Path, image_size: int | None) -> LazySet:
    names = [folder.name for folder in class_folders(root)]
    if all(folded(name) in (*_SPLIT_NAMES["train"], *_SPLIT_NAMES["test"]) for name in names):
        raise InputError(
            f"the images in {' and '.join(names)} have no labels. Give each class a folder there."
        )
    return open_split(root, [root], image_size)


def _split_folders(root: Path) -> dict[str, Path]:
    """A folder of loose images is not a split: it is unlabelled, or it is the class of trains."""
    splits = {}
    for split, names in _SPLIT_NAMES.items():
        present = filter(None, (subfolder(root, name) for name in names))
        if labelled := next(filter(_is_labelled, present), None):
            splits[split] = labelled
    return splits


def _is_labelled(split: Path) -> bool:
    return any(folded(folder.name) != "images" and has_images(folder) for folder in subfolders(split))


def _name(folder: Path) -> str:
    # A name that is not UTF-8 could not be written to a checkpoint or a sidecar.
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace")).strip()


def _kind(split: Path, class_names: tuple[str, ...], store: FileStore) -> str | None:
    if all(map(WORDNET_ID.fullmatch, class_names)):
        if store.shape == KNOWN_SETS["tiny-imagenet"].image_shape:
            return "tiny-imagenet"
        if store.shape is None:
            return "imagenet"
    places = (split.absolute(), split.absolute().parent)
    return next(
        filter(None, (kind_from_name(place, store.shape, len(class_names)) for place in places)), None
    )
