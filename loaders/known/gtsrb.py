"""The German traffic signs: class folders of tracks, and a flat test folder with a table of labels."""

from functools import partial
from pathlib import Path

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.folders.classes import Classes
from fastcore_at.loaders.folders.files import open_files
from fastcore_at.loaders.folders.listed import open_listed, read_columns
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.readers import Opener, Reader, named_splits

_CLASS_NAMES = tuple(f"{number:05}" for number in range(43))
_TEST_LABELS = "GT-final_test.csv"


def find_gtsrb(folder: Path) -> Reader | None:
    for root in (folder / "gtsrb" / "GTSRB", folder / "GTSRB", folder):
        openers: dict[str, Opener] = {}
        # torchvision fetches a smaller set, in Training. Only its tables tell that from anyone's folder.
        final, smaller = root / "Final_Training" / "Images", root / "Training"
        if final.is_dir() or any(smaller.glob("000??/GT-000??.csv")):
            openers["train"] = partial(_open_train, final if final.is_dir() else smaller)
        if (test := root / "Final_Test" / "Images").is_dir():
            openers["test"] = partial(_open_test, test)
        if openers:
            return named_splits(openers)
    return None


def _open_train(folder: Path, image_size: int | None) -> LazySet:
    classes = Classes([folder])
    if strangers := [name for name in classes.names if name not in _CLASS_NAMES]:
        raise InputError(f"{folder / strangers[0]} is not one of GTSRB's classes, 00000 to 00042")
    paths, places = classes.files(folder)
    labels = [int(classes.names[place]) for place in places]
    # TRACK_FRAME.ppm. A track is some 30 frames of one sign, which would flatter a hold-out that split it.
    tracks = [
        f"{label} {Path(path).stem.partition('_')[0]}" for path, label in zip(paths, labels, strict=True)
    ]
    groups = np.unique(tracks, return_inverse=True)[1]
    return open_files(paths, labels, _CLASS_NAMES, image_size, lambda _: "gtsrb", groups)


def _open_test(folder: Path, image_size: int | None) -> LazySet:
    tables = (place / _TEST_LABELS for place in (folder, *folder.absolute().parents[:3]))
    if (table := next(filter(Path.is_file, tables), None)) is None:
        raise InputError(f"the test labels ship apart, as {_TEST_LABELS}. Put that file in {folder}.")
    rows = (
        (file, number.removesuffix(".0").zfill(5) if number else "")
        for file, number in read_columns(table, "Filename", "ClassId")
    )
    return open_listed(folder, table, rows, _CLASS_NAMES, image_size, "gtsrb")
