"""ImageNet (ILSVRC2012), from its own archives or Kaggle's. Its validation images are the test split."""

import gzip
import io
import tarfile
from functools import partial
from pathlib import Path

from fastcore_at.errors import InputError
from fastcore_at.files import MOST_TEXT_BYTES
from fastcore_at.loaders.folders.classes import WORDNET_ID, Classes, open_split
from fastcore_at.loaders.folders.listed import lines_of, open_listed, read_columns
from fastcore_at.loaders.folders.walk import images_in, subfolder, subfolders
from fastcore_at.loaders.guards import amount, check_bytes, damaged_unless, naming, read_file
from fastcore_at.loaders.known.matlab import read_variables
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.readers import Opener, Reader, named_splits

_KIND = "imagenet"
_DEVKIT, _KAGGLE_LABELS = "ILSVRC2012_devkit_t12", "LOC_val_solution.csv"
_KAGGLE_IMAGES = Path("ILSVRC", "Data", "CLS-LOC")
_MAX_DEVKIT_BYTES = 256 << 20


def find_imagenet(folder: Path) -> Reader | None:
    root = folder / _KAGGLE_IMAGES if (folder / _KAGGLE_IMAGES).is_dir() else folder
    train, val = (
        subfolder(root, "train", "ILSVRC2012_img_train"),
        subfolder(root, "val", "ILSVRC2012_img_val"),
    )
    if train and not (_has_synsets(train) or any(train.glob("n????????.tar"))):
        return None
    # Any other arrangement of synsets is an ordinary image folder, and is known by its classes.
    is_flat = val is not None and any(Path(path).name.startswith("ILSVRC2012_val") for path in images_in(val))
    is_packed = (train is None and (root / "ILSVRC2012_img_train.tar").is_file()) or (
        train is not None and not _has_synsets(train)
    )
    openers: dict[str, Opener] = {}
    if is_packed:
        openers["train"] = _refuse_archives
    elif train and is_flat:
        openers["train"] = partial(open_split, train, [train], kind=_KIND)
    if val and is_flat:
        openers["test"] = partial(_open_flat, val, train if train and not is_packed else None)
    return named_splits(openers)


def _has_synsets(folder: Path) -> bool:
    return any(WORDNET_ID.fullmatch(inner.name) for inner in subfolders(folder))


def _refuse_archives(image_size: int | None) -> LazySet:
    raise InputError("its images are still in tar files. Unpack each class's file into train/<its name>/.")


def _open_flat(val: Path, train: Path | None, image_size: int | None) -> LazySet:
    names = (_KAGGLE_LABELS, _DEVKIT, f"{_DEVKIT}.tar.gz")
    tables = (
        place / name for place in val.absolute().parents[: 1 + len(_KAGGLE_IMAGES.parts)] for name in names
    )
    if (table := next(filter(Path.exists, tables), None)) is None:
        raise InputError(f"{val} has no labels. Put {_DEVKIT}.tar.gz or {_KAGGLE_LABELS} beside it.")
    if table.name == _KAGGLE_LABELS:
        rows = [
            (file, boxes.partition(" ")[0])
            for file, boxes in read_columns(table, "ImageId", "PredictionString")
        ]
    else:
        rows = _devkit_rows(table)
    classes = Classes([train]).names if train else tuple(sorted({name for _, name in rows}))
    return open_listed(val, table, rows, classes, image_size, _KIND)


def _devkit_rows(devkit: Path) -> list[tuple[str, str]]:
    """The devkit numbers the classes in an order of its own, which meta.mat turns into synsets."""
    with naming(devkit), damaged_unless("ImageNet's devkit"):
        meta, truth = _devkit_files(devkit, "meta.mat", "ILSVRC2012_validation_ground_truth.txt")
        synsets = read_variables(meta, check_bytes)["synsets"].records()
        names = {synset["ILSVRC2012_ID"].array().item(): synset["WNID"].text() for synset in synsets}
        numbers = map(int, lines_of(truth))
        return [(f"ILSVRC2012_val_{line:08}.JPEG", names[number]) for line, number in enumerate(numbers, 1)]


def _devkit_files(devkit: Path, *names: str) -> list[bytes]:
    if devkit.is_dir():
        return [read_file(devkit / "data" / name, MOST_TEXT_BYTES) for name in names]
    # tarfile would unpack any amount in looking for a member.
    with gzip.open(devkit) as stream:
        unpacked = stream.read(_MAX_DEVKIT_BYTES + 1)
    if len(unpacked) > _MAX_DEVKIT_BYTES:
        raise InputError(f"it unpacks to over {amount(_MAX_DEVKIT_BYTES)}, so it is not ImageNet's devkit")
    with tarfile.open(fileobj=io.BytesIO(unpacked), mode="r:") as archive:
        members = [archive.getmember(f"{_DEVKIT}/data/{name}") for name in names]
    return [unpacked[member.offset_data : member.offset_data + member.size] for member in members]
