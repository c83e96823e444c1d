"""Writes tiny copies of the published sets, in the layouts that they ship in."""

import gzip
import io
import json
import pickle
import shutil
import struct
import tarfile

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet
from scipy.io import savemat

from fastcore_at.loaders.known.cifar import CIFAR10_NAMES
from tests.loaders.samples import random_set, save, smooth

DATA = random_set(15, (32, 32, 3), classes=10)
SPLITS = {"train": DATA.take(slice(10)), "test": DATA.take(slice(10, None))}
FINE_NAMES = tuple(f"fine{number}" for number in range(100))
SYNSETS = ("n01440764", "n02105855", "n09999999")


def made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def planes(part):
    return part.images.transpose(0, 3, 1, 2).reshape(len(part), -1)


def cifar10_binary(root):
    folder = made(root / "cifar-10-batches-bin")
    for number in range(6):
        part = DATA.take([2 * number, 2 * number + 1]) if number < 5 else SPLITS["test"]
        name = f"data_batch_{number + 1}.bin" if number < 5 else "test_batch.bin"
        np.column_stack([part.labels, planes(part)]).astype(np.uint8).tofile(folder / name)
    return folder


def cifar100_binary(root):
    folder = made(root / "cifar-100-binary")
    (folder / "fine_label_names.txt").write_text("\n".join(FINE_NAMES) + "\n\n")
    for split, part in SPLITS.items():
        np.column_stack([part.labels // 5, part.labels, planes(part)]).astype(np.uint8).tofile(
            folder / f"{split}.bin"
        )
    return folder


def cifar100_pickle(root):
    folder = made(root / "cifar-100-python")
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": list(FINE_NAMES)}))
    for split, part in SPLITS.items():
        batch = {
            b"data": planes(part),
            b"fine_labels": part.labels.tolist(),
            b"coarse_labels": [0] * len(part),
        }
        (folder / split).write_bytes(pickle.dumps(batch))
    return folder


def write_parquet(folder, label, names):
    def cell(image):
        Image.fromarray(image).save(encoded := io.BytesIO(), "PNG")
        return {"bytes": encoded.getvalue(), "path": None}

    notes = {"huggingface": json.dumps({"info": {"features": {label: {"names": names}}}})}
    shards = {
        "train-00000-of-00002": slice(4),
        "train-00001-of-00002": slice(4, 10),
        "test-00000-of-00001": slice(10, 15),
    }
    for name, rows in shards.items():
        table = pa.table({"img": [*map(cell, DATA.images[rows])], label: DATA.labels[rows]}, metadata=notes)
        parquet.write_table(table, made(folder) / f"{name}.parquet")
    return folder.parent


def cifar10_parquet(root):
    return write_parquet(root / "cifar10" / "plain_text", "label", CIFAR10_NAMES)


def cifar100_parquet(root):
    return write_parquet(root / "CIFAR-100" / "cifar100", "fine_label", FINE_NAMES)


def svhn(root, **options):
    for split, part in SPLITS.items():
        labels = np.where(part.labels, part.labels, 10)[:, None].astype(np.uint8)
        savemat(
            made(root / "svhn") / f"{split}_32x32.mat",
            {"X": part.images.transpose(1, 2, 3, 0), "y": labels},
            **options,
        )
    return root / "svhn"


def idx(array):
    return struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def mnist(root, ending=""):
    for part, array in {"images": DATA.images[:, :4, :4, 0], "labels": DATA.labels}.items():
        content = gzip.compress(idx(array), mtime=0) if ending else idx(array)
        (made(root / "mnist") / f"train-{part}-idx{array.ndim}-ubyte{ending}").write_bytes(content)
    return root / "mnist"


def devkit(parent):
    """It gives the first two validation images the first and the last synset."""
    folder = made(parent / "ILSVRC2012_devkit_t12" / "data")
    synsets = np.array([*enumerate(reversed(SYNSETS), 1)], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(folder / "meta.mat", {"synsets": synsets})
    (folder / "ILSVRC2012_validation_ground_truth.txt").write_text("3\n1\n")
    return folder.parent


def archived(folder):
    with tarfile.open(f"{folder}.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    shutil.rmtree(folder)


def imagenet_val(root):
    for number in (1, 2):
        save(root / "imagenet" / "val" / f"ILSVRC2012_val_{number:08}.JPEG", smooth(8, 8, number))
    return devkit(root / "imagenet").parent
