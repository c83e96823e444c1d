"""Fetch a set into the cache, from the addresses and with the checksums that torchvision has."""

import tempfile
from pathlib import Path

from filelock import FileLock

from fastcore_at.errors import InputError
from fastcore_at.loaders.cache import cache_folder

_NOT_IN_TORCHVISION = ("tiny-imagenet", "imagenet")


def download(kind: str) -> Path:
    cache = cache_folder()
    folder = cache / kind
    by_hand = f"Unpack it into ./data/{kind} or {folder}, or name its folder."
    if kind in _NOT_IN_TORCHVISION:
        raise InputError(f"no copy was found, and this set is not downloaded for you. {by_hand}")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Runs that start together download once, and an interrupted one leaves no half of a folder.
        with FileLock(cache / f"{kind}.lock"), tempfile.TemporaryDirectory(dir=cache) as scratch:
            if not folder.exists():
                _fetch(kind, Path(scratch), unpacked := Path(scratch, kind))
                unpacked.rename(folder)
    except Exception as error:  # Network, checksum and archive errors share no narrower base.
        raise InputError(f"no copy was found, and the download failed ({error}). {by_hand}") from error
    return folder


def _fetch(kind: str, scratch: Path, folder: Path) -> None:
    from torchvision.datasets import CIFAR10, CIFAR100, GTSRB, MNIST, SVHN, utils

    if kind == "mnist":
        MNIST(folder, download=True)
    elif kind in ("svhn", "gtsrb"):
        for split in ("train", "test"):
            (SVHN if kind == "svhn" else GTSRB)(folder, split, download=True)
    else:
        # Its own class would go on to read the batches with an unrestricted pickle.
        cifar = CIFAR10 if kind == "cifar10" else CIFAR100
        utils.download_and_extract_archive(
            cifar.url, scratch, folder, filename=cifar.filename, md5=cifar.tgz_md5
        )
