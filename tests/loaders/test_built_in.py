import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from fastcore_at.errors import InputError
from fastcore_at.loaders import has_split, read_source
from tests.loaders.samples import assert_same, random_set

DATA = random_set(12, (32, 32, 3), classes=10)
FOLDER = "cifar-10-batches-py"


def write_batches(parent, protocol=4):
    folder = Path(parent, FOLDER)
    folder.mkdir(parents=True)
    for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        part = DATA.take([2 * number, 2 * number + 1])
        batch = {"data": part.images.transpose(0, 3, 1, 2).reshape(2, -1), "labels": part.labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    return folder


@pytest.fixture(autouse=True)
def _nowhere(tmp_path, monkeypatch):
    """An empty working folder and cache, and no downloads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTCORE_AT_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr("fastcore_at.loaders.known.downloads._fetch", None)


@pytest.mark.parametrize(
    ("place", "protocol"), [("data", 0), ("data", 1), ("data", 2), ("data", 3), (".", 4), ("cache", 5)]
)
def test_a_copy_of_cifar10_is_found(place, protocol):
    write_batches(place, protocol)
    train = read_source("cifar10")
    assert_same(train, DATA.take(slice(10)))
    assert_same(read_source("cifar10", "test"), DATA.take(slice(10, None)))
    assert (train.kind, train.class_names[9]) == ("cifar10", "truck")


def test_a_path_to_the_batches_or_their_parent():
    folder = write_batches("elsewhere")
    for path in (folder, folder.parent):
        assert has_split(path, "test")
        assert_same(read_source(path), DATA.take(slice(10)))
    (folder / "data_batch_3").unlink()
    with pytest.raises(InputError, match="data_batch_3: No such file"):
        read_source(folder)


def test_python_2_pickles_are_read():
    planes = DATA.images[:1].transpose(0, 3, 1, 2).tobytes()
    (write_batches("data") / "test_batch").write_bytes(
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89T\x00\x0c\x00\x00" + planes + b"tbU\x06labels]K\x00au."
    )
    assert_same(read_source("cifar10", "test"), DATA.take([0]))


def test_digits_have_a_fixed_stratified_split():
    train, test = read_source("digits"), read_source(Path("digits"), "test")
    assert (len(train), len(test), train.shape, train.kind) == (1442, 355, (1, 8, 8), "digits")
    assert (train.images.min(), train.images.max()) == (0, 255)
    assert np.abs(np.bincount(train.labels) / 4 - np.bincount(test.labels)).max() <= 1
    assert not {image.tobytes() for image in train.images} & {image.tobytes() for image in test.images}
    assert test.fingerprint() == "109469b385ba52f120a867cfd770b45b"


def test_digits_name_the_extra_that_they_need(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(InputError, match=r"fastcore-at\[demo\]"):
        read_source("digits")
