"""Every format that we read, changed in one seeded place at a time: it is read right, or clearly refused."""

import os

import numpy as np
import pytest

from fastcore_at.loaders import ImageSet, pack
from fastcore_at.loaders.beton.layout import Field, FieldType
from tests.loaders import published
from tests.loaders.confined import confined
from tests.loaders.samples import IMAGE, LABEL, build_beton, jpeg, random_set, raw, save, smooth
from tests.loaders.test_feeds import DALI, FFCV

LONG = int(os.environ.get("FASTCORE_AT_FUZZ_TRIALS", "2000"))
DATA = random_set(8, (4, 4, 3), class_names=("a", "b", "c"), groups=np.arange(8))
CHECKSUMMED = {"spoils": 0}


def beton(root):
    fields = [IMAGE, LABEL, Field("soft", FieldType.NDARRAY, (2,), "<f4"), Field("meta", FieldType.JSON)]
    samples = [((raw, jpeg)[n % 2](smooth(16, 17 + n, n)), n, bytes(8), b'{"a": 1}\0') for n in range(8)]
    return (path := build_beton(root / "a.beton", fields, samples)), path, {}


def beton_of_floats(root):
    pack(ImageSet(DATA.images / np.float32(256), DATA.labels), root / "a.beton")
    return root / "a.beton", root / "a.beton", {}


def sidecar(root):
    pack(DATA, root / "a.beton")
    return root / "a.beton", root / "a.beton.json", {"spoils": 0}


def npz(root, write=np.savez):
    write(root / "a.npz", x_train=DATA.images, y_train=DATA.labels, class_names=DATA.class_names)
    return root / "a.npz", root / "a.npz", CHECKSUMMED


def inside(write, file, **options):
    return lambda root: ((folder := write(root)), folder / file, options)


def devkit_archive(root):
    published.archived((folder := published.imagenet_val(root)) / "ILSVRC2012_devkit_t12")
    return folder, folder / "ILSVRC2012_devkit_t12.tar.gz", {"split": "test", **CHECKSUMMED}


def picture(suffix):
    def write(root):
        for name in ("a/0.png", "b/1.png"):
            save(root / name, smooth(8, 8))
        return root, save(root / "b" / f"2.{suffix}", smooth(16, 24)), {"spoils": 1}

    return write


FORMATS = {
    "beton": beton,
    "beton of floats": beton_of_floats,
    "sidecar": sidecar,
    "npz": npz,
    "compressed npz": lambda root: npz(root, np.savez_compressed),
    # One packed word holds the labels of a whole file.
    "parquet": inside(published.cifar10_parquet, "plain_text/train-00000-of-00002.parquet", spoils=4),
    # Its labels take two bytes each.
    "cifar pickle": inside(published.cifar100_pickle, "train", spoils=5),
    "cifar names": inside(published.cifar100_pickle, "meta", spoils=0),
    "cifar binary": inside(published.cifar10_binary, "data_batch_1.bin"),
    "mnist": inside(published.mnist, "train-images-idx3-ubyte"),
    "gzipped mnist": inside(
        lambda root: published.mnist(root, ".gz"), "train-images-idx3-ubyte.gz", spoils=0
    ),
    # Neighbouring bytes belong to different samples.
    "svhn": inside(published.svhn, "train_32x32.mat", spoils=8),
    "compressed svhn": inside(
        lambda root: published.svhn(root, do_compression=True), "train_32x32.mat", spoils=0
    ),
    "devkit": inside(published.imagenet_val, "ILSVRC2012_devkit_t12/data/meta.mat", split="test"),
    "devkit archive": devkit_archive,
}
PICTURES = {name: picture(name) for name in ("jpg", "png", "gif", "tif", "bmp", "webp", "ppm", "jp2", "avif")}


def campaign(source, file, options, trials, most=400):
    outcomes, peak = confined("fuzz", 3000, source=source, file=file, trials=trials, **options)
    print(outcomes, f"peak {peak} MiB")
    assert sum(outcomes.values()) == trials and peak < most
    return outcomes


@pytest.mark.parametrize("name", FORMATS)
def test_a_changed_file_is_read_or_refused(tmp_path, name):
    assert campaign(*FORMATS[name](tmp_path), 500 if name == "beton" else 80)["refused"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FORMATS | PICTURES)
def test_at_length(tmp_path, name):
    # A picture may claim as many pixels as the limit allows.
    campaign(*(FORMATS | PICTURES)[name](tmp_path), LONG, 1500 if name in PICTURES else 400)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["cifar10_raw", "cifar10_jpg", "variable_mixed", "ndarray_image", "extra_fields", "two_workers"]
)
def test_ffcvs_own_files(ffcv_file, name):
    assert campaign(path := ffcv_file(name), path, {}, LONG // 4)["refused"]


@pytest.mark.parametrize("loader", ["torch", FFCV, DALI])
@pytest.mark.parametrize("trials", [60, pytest.param(LONG, marks=pytest.mark.exhaustive)])
def test_a_changed_beton_file_streams_or_is_refused(tmp_path, loader, trials, lenient):
    """ffcv may fail on a part that we do not read, and then leaves the file to our reader."""
    path, _, _ = beton(tmp_path)
    # ffcv compiles code for each Loader, which numba never frees.
    trials = min(trials, 150) if loader == "ffcv" else trials
    assert campaign(path, path, {"loader": loader}, trials, 1500).keys() == {"read", "refused"}
