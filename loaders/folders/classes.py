"""Folders with one subfolder for each class, alone or inside train and test folders."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.loaders.folders.files import FileStore, open_files
from fastcore_at.loaders.folders.walk import (
    has_images,
    images_in,
    images_under,
    sorting_key,
    subfolders,
)
from fastcore_at.loaders.kinds import KNOWN_SETS, kind_from_name
from fastcore_at.loaders.labels import folded
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.readers import Reader, named_splits, one_split

logger = logging.getLogger("fastcore_at")

_SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
_SPLIT_WORDS = [*chain(*_SPLIT_NAMES.values())]
# Also as in seg_train, training_set or val2017.
_SPLIT_NAME = re.compile(
    rf"(?:.*[-_ ])?({'|'.join(_SPLIT_WORDS)})(?:[-_ ]?(?:set|data|dataset|images|split|\d+))?"
)
_MOST_NAMED = 10
WORDNET_ID = re.compile(r"n\d{8}")


class Classes:
    """The classes of some splits together, so that one which a split lacks keeps its number."""

    def __init__(self, splits: Sequence[Path]) -> None:
        self.folders = {split: class_folders(split) for split in splits}
        spellings = [{_name(folder) for folder in folders} for folders in self.folders.values()]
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
        for folder in self.folders[split]:
            members[self._numbers[self._key(_name(folder))]] += images_under(folder)
        paths = [path for own in members for path in sorted(own, key=sorting_key)]
        return paths, [label for label, own in enumerate(members) for _ in own]

    def _key(self, name: str) -> str:
        return name if folded(name) in self._cased else folded(name)


def class_folders(split: Path) -> list[Path]:
    return [folder for folder in subfolders(split) if has_images(folder)]


def find_class_folders(root: Path) -> Reader | None:
    place, inner = root, class_folders(root)
    if not inner:
        return None
    # An archive often unpacks into a folder of its own name.
    while not (splits := _split_folders(inner)) and len(inner) == 1:
        place, inner = inner[0], class_folders(inner[0])
    if not splits:
        is_wrapped = len(inner) > 1 and not any(images_in(place))
        return one_split(partial(_open_unsplit, place if is_wrapped else root))
    strays, folders = [folder for folder in inner if not _split_of(folder)], list(splits.values())
    return named_splits({name: partial(_open_beside, strays, path, folders) for name, path in splits.items()})


def open_split(
    split: Path, splits: Sequence[Path], image_size: int | None, kind: str | None = None
) -> LazySet:
    """`splits` are all the folders whose classes count, the training one first."""
    classes = Classes(splits)
    paths, labels = classes.files(split)
    if loose := sorted(images_in(split)):
        logger.warning(f"Left out {len(loose)} images or broken links in no class's folder: {loose[0]}")
    if split == splits[0] and (empty := sorted(set(subfolders(split)) - set(classes.folders[split]))):
        logger.warning(f"These folders of {split} hold no images, so they are not classes: {_listed(empty)}")
    if split == splits[0] and (unseen := sorted(set(range(len(classes.names))) - set(labels))):
        names = ", ".join(classes.names[label] for label in unseen)
        logger.warning(f"{split} has no images of these classes, so they cannot be learned: {names}")
    return open_files(
        paths, labels, classes.names, image_size, lambda store: kind or _kind(split, classes.names, store)
    )


def _open_beside(strays: list[Path], split: Path, splits: list[Path], image_size: int | None) -> LazySet:
    if strays and split == splits[0]:
        logger.warning(
            f"{split} is taken for a split, so the images beside it are left out: {_listed(strays)}"
        )
    return open_split(split, splits, image_size)


def _open_unsplit(root: Path, image_size: int | None) -> LazySet:
    folders = class_folders(root)
    if all(map(_split_of, folders)):
        raise InputError(f"the images in {_listed(folders)} have no labels. Give each class a folder there.")
    inner = [class_folders(folder) for folder in folders]
    for folder, own in zip(folders, inner, strict=True):
        if set(map(_split_of, own)) >= _SPLIT_NAMES.keys():
            raise InputError(
                f"{folder} has splits of its own, so as a class it would train on its test images. "
                "Arrange the folders as train/CLASS and test/CLASS."
            )
    if len(inner[0]) > 1 and len({_listed(own) for own in inner}) == 1:
        logger.warning(
            f"The classes of {root} are taken to be {_listed(folders)}. "
            f"If they are {_listed(inner[0])}, name one of those folders."
        )
    return open_split(root, [root], image_size)


def _split_of(folder: Path) -> str | None:
    match = _SPLIT_NAME.fullmatch(folded(folder.name))
    return next((split for split, names in _SPLIT_NAMES.items() if match and match[1] in names), None)


def _split_folders(folders: list[Path]) -> dict[str, Path]:
    """A folder of loose images is not a split: it is unlabelled, or it is the class of trains."""
    labelled = [folder for folder in folders if _split_of(folder) and _is_labelled(_unwrapped(folder))]
    # Among other folders, a lone name such as bullet_train is more likely a class.
    if len(set(map(_split_of, labelled))) < len(_SPLIT_NAMES) and not all(map(_split_of, folders)):
        labelled = [folder for folder in labelled if not _precedence(folder)[0]]
    splits = {}
    for split in _SPLIT_NAMES:
        if own := [folder for folder in labelled if _split_of(folder) == split]:
            best = min(map(_precedence, own))
            if len(equals := [folder for folder in own if _precedence(folder) == best]) > 1:
                raise InputError(f"each of {_listed(equals)} could be its {split} split. Name one of them.")
            splits[split] = _unwrapped(equals[0])
    return splits


def _precedence(split: Path) -> tuple[bool, int]:
    """Plain names come before longer ones, and then test before val."""
    match = _SPLIT_NAME.fullmatch(folded(split.name))
    assert match is not None
    return match[0] != match[1], _SPLIT_WORDS.index(match[1])


def _unwrapped(split: Path) -> Path:
    """train/train/CLASS and train/images/CLASS are train/CLASS."""
    inner = class_folders(split)
    return inner[0] if [folded(each.name) for each in inner] in (["images"], [folded(split.name)]) else split


def _is_labelled(split: Path) -> bool:
    return any(folded(folder.name) != "images" and has_images(folder) for folder in subfolders(split))


def _listed(folders: Sequence[Path]) -> str:
    return ", ".join(map(_name, folders[:_MOST_NAMED])) + ", ..." * (len(folders) > _MOST_NAMED)


def _name(folder: Path) -> str:
    # A name that is not UTF-8 could not be written to a checkpoint or a sidecar.
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace")).strip()


def _kind(split: Path, class_names: tuple[str, ...], store: FileStore) -> str | None:
    if all(map(WORDNET_ID.fullmatch, class_names)):
        if store.shape == KNOWN_SETS["tiny-imagenet"].image_shape:
            return "tiny-imagenet"
        if store.shape is None:
            return "imagenet"
    return kind_from_name((split.absolute(), split.absolute().parent), store.shape, len(class_names))
