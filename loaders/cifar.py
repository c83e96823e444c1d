"""CIFAR-10 in the pickled batches that its authors publish."""

import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fastcore_at.errors import InputError
from fastcore_at.loaders.guards import naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.stacking import stack_array

FOLDER = "cifar-10-batches-py"
_BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_CLASS_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

# All that a pickled array asks for. Stand-ins keep the ndarray constructor, which can view any memory, away.
_ARRAY_PARTS = {
    ("numpy", "dtype"): np.dtype,
    ("numpy", "ndarray"): None,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy.core.numeric", "_frombuffer"): (
        lambda buffer, dtype, shape, order: np.frombuffer(buffer, dtype).reshape(shape, order=order)
    ),
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and data may not run code")
        return _ARRAY_PARTS[key]


def find_batches(folder: Path) -> Path | None:
    """The folder of batches that `folder` is or contains."""
    for candidate in (folder / FOLDER, folder):
        if any(batches_have_split(candidate, split) for split in _BATCHES):
            return candidate
    return None


def batches_have_split(folder: Path, split: str) -> bool:
    return any((folder / name).is_file() for name in _BATCHES[split])


def read_batches(folder: Path, split: str, image_size: int | None) -> ImageSet:
    batches = [_read_batch(folder / name) for name in _BATCHES[split]]
    images = np.concatenate([batch.images for batch in batches])
    labels = np.concatenate([batch.labels for batch in batches])
    return ImageSet(stack_array(images, image_size), labels, _CLASS_NAMES, "cifar10")


def read_cifar10(split: str, image_size: int | None) -> ImageSet:
    """Read a copy that is already on this machine, else download one."""
    cache = Path(os.environ.get("FASTCORE_AT_DATA") or "~/.cache/fastcore-at/data").expanduser()
    copies = (find_batches(place) for place in (Path("data"), Path(), cache))
    return read_batches(next(filter(None, copies), None) or _download(cache), split, image_size)


def _read_batch(path: Path) -> ImageSet:
    with naming(path), path.open("rb") as stream:
        try:
            batch = _ArrayUnpickler(stream, encoding="latin1").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            planes, labels = batch["data"].reshape(-1, 3, 32, 32), batch["labels"]
        except Exception as error:  # A damaged pickle can raise almost anything.
            raise InputError(f"it is damaged, or is not a CIFAR-10 batch ({error})") from error
        return ImageSet(planes.transpose(0, 2, 3, 1), labels, _CLASS_NAMES)


def _download(cache: Path) -> Path:
    from torchvision.datasets import CIFAR10, utils

    folder = cache / FOLDER
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Runs that start together download once, and an interrupted one leaves no half of a folder.
        with FileLock(cache / f"{FOLDER}.lock"), tempfile.TemporaryDirectory(dir=cache) as unpacked:
            if not batches_have_split(folder, "train"):
                utils.download_and_extract_archive(
                    CIFAR10.url, cache, unpacked, filename=CIFAR10.filename, md5=CIFAR10.tgz_md5
                )
                Path(unpacked, FOLDER).rename(folder)
    except Exception as error:  # Network, checksum and archive errors share no narrower base.
        raise InputError(
            f"no copy was found, and the download failed ({error}). "
            f"Unpack {CIFAR10.url} into ./data or {cache}."
        ) from error
    return folder
