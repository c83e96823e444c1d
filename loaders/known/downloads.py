"""Fetch a set into the cache, from the addresses and with the checksums that torchvision has."""

import logging
import shutil
from pathlib import Path

from filelock import FileLock

from fastcore_at.errors import InputError
from fastcore_at.loaders.machine import cache_folder

logger = logging.getLogger("fastcore_at")

_PUBLISHED_FILES = {
    "cifar10": "cifar-10-python.tar.gz",
    "cifar100": "cifar-100-python.tar.gz",
    "svhn": "train_32x32.mat and test_32x32.mat",
    "mnist": "train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz, t10k-images-idx3-ubyte.gz and "
    "t10k-labels-idx1-ubyte.gz",
    "gtsrb": "GTSRB-Training_fixed.zip, GTSRB_Final_Test_Images.zip and GTSRB_Final_Test_GT.zip",
    "tiny-imagenet": "tiny-imagenet-200.zip",
    "imagenet": "ILSVRC2012's train and val folders, and ILSVRC2012_devkit_t12.tar.gz",
}
_HOMES = {
    **dict.fromkeys(("cifar10", "cifar100"), "https://www.cs.toronto.edu/~kriz/cifar.html"),
    "svhn": "http://ufldl.stanford.edu/housenumbers/",
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "gtsrb": "https://benchmark.ini.rub.de/",
    "tiny-imagenet": "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
    "imagenet": "https://image-net.org/",
}
_NOT_IN_TORCHVISION = ("tiny-imagenet", "imagenet")


def download(kind: str) -> Path:
    cache = cache_folder()
    folder, scratch = cache / kind, cache / f".{kind}.partial"
    by_hand = (
        f"Get {_PUBLISHED_FILES[kind]} from {_HOMES[kind]} and unpack it into ./data/{kind} or {folder}. "
        "Or give the path of a copy that you have: a folder, an .npz or a .beton file."
    )
    if kind in _NOT_IN_TORCHVISION:
        raise InputError(f"no copy was found, and this set is not downloaded for you. {by_hand}")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Runs that start together download once, and an interrupted one leaves no half of a folder.
        with FileLock(cache / f"{kind}.lock"):
            if not any(folder.glob("*")):
                logger.warning("No copy of %s was found. Downloading it to %s.", kind, folder)
                try:
                    shutil.rmtree(scratch, ignore_errors=True)
                    _fetch(kind, scratch, scratch / kind)
                    (scratch / kind).rename(folder)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
    except Exception as error:  # Network, checksum and archive errors share no narrower base.
        cause = " ".join(str(error).split())
        raise InputError(f"no copy was found, and the download failed ({cause}). {by_hand}") from error
    return folder


def _fetch(kind: str, scratch: Path, folder: Path) -> None:
    """torchvision unpacks an archive only once its checksum is right."""
    from torchvision.datasets import CIFAR10, CIFAR100, GTSRB, MNIST, SVHN, utils

    if kind == "gtsrb":
        for split in ("train", "test"):
            GTSRB(folder, split, download=True)
    elif kind == "svhn":
        for url, name, checksum in (SVHN.split_list["train"], SVHN.split_list["test"]):
            utils.download_url(url, folder, name, checksum)
    elif kind == "mnist":
        MNIST(folder, download=True)
    else:
        # Its own class would go on to read the batches with an unrestricted pickle.
        cifar = CIFAR10 if kind == "cifar10" else CIFAR100
        utils.download_and_extract_archive(
            cifar.url, scratch, folder, filename=cifar.filename, md5=cifar.tgz_md5
        )
