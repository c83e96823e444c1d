"""Tiny copies of the published sets, each in the layouts that it ships in."""

import gzip
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastcore_at.errors import InputError
from fastcore_at.loaders import ImageSet, LazySet, guards, has_split, hold_out, open_source, pack, read_source
from fastcore_at.loaders.known.cifar import CIFAR10_NAMES
from tests.loaders.published import (
    DATA,
    FINE_NAMES,
    SPLITS,
    SYNSETS,
    archived,
    cifar10_binary,
    cifar10_parquet,
    cifar100_binary,
    cifar100_parquet,
    cifar100_pickle,
    devkit,
    idx,
    made,
    svhn,
    write_parquet,
)
from tests.loaders.samples import assert_same, random_set, save, smooth


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """An empty ./data and cache, and no downloads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTCORE_AT_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr("fastcore_at.loaders.known.downloads._fetch", None)
    return made(tmp_path / "data")


@pytest.mark.parametrize(
    ("write", "kind", "last_name"),
    [
        (cifar10_binary, "cifar10", "truck"),
        (cifar10_parquet, "cifar10", "truck"),
        (cifar100_binary, "cifar100", "fine99"),
        (cifar100_pickle, "cifar100", "fine99"),
        (cifar100_parquet, "cifar100", "fine99"),
        (svhn, "svhn", "9"),
    ],
)
def test_a_set_is_read_by_its_folder_and_by_its_name(data, write, kind, last_name):
    folder = shutil.copytree(write(data), "renamed")
    for source in (folder, kind):
        for split, wanted in SPLITS.items():
            read = read_source(source, split)
            assert_same(read, wanted)
            assert (read.kind, read.class_names[-1]) == (kind, last_name)


@pytest.mark.parametrize(
    ("write", "file"),
    [
        (cifar10_binary, "data_batch_2.bin"),
        (cifar100_pickle, "train"),
        (cifar10_parquet, "plain_text/train-00001-of-00002.parquet"),
        (svhn, "train_32x32.mat"),
    ],
)
def test_a_cut_file_is_named(data, write, file):
    path = (folder := write(data)) / file
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{file}: it is damaged"):
        read_source(folder)


def test_a_missing_shard_or_library_or_choice_is_named(data, monkeypatch):
    (cifar10_parquet(data) / "plain_text" / "train-00001-of-00002.parquet").unlink()
    with pytest.raises(InputError, match="one of 2 files, but there are 1"):
        read_source(data / "cifar10")
    cifar10_binary(data), cifar100_pickle(data)
    with pytest.raises(InputError, match="it holds cifar10 and cifar100"):
        read_source(data)
    with pytest.raises(InputError, match=r"imagenet: no copy was found.*unpack it into"):
        read_source("imagenet")
    assert_same(read_source(svhn(data) / "test_32x32.mat"), SPLITS["test"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"fastcore-at\[formats\]"):
        read_source(data / "cifar10", "test")


def test_shards_or_a_class_list_that_would_shift_the_classes_are_refused(data):
    shards = cifar10_parquet(data) / "plain_text"
    other = write_parquet(Path("other/shards"), "label", CIFAR10_NAMES[::-1]) / "shards"
    shutil.copy(other / "train-00001-of-00002.parquet", shards)
    with pytest.raises(
        InputError, match=r"00001-of-00002.parquet: its class names are not those of train-00000"
    ):
        read_source(shards)
    names = cifar100_binary(data) / "fine_label_names.txt"
    names.write_text("\ufeff# names\r\n" + "\r\n".join(f"fine {number} " for number in range(100)))
    assert read_source(names.parent).class_names[::99] == ("fine 0", "fine 99")
    names.write_text("\n".join(["name", *FINE_NAMES]))
    with pytest.raises(InputError, match="lists 101 classes"):
        read_source(names.parent)


def test_the_users_own_folder_wins_over_a_sets_name():
    save(Path("digits/a/0.png"), DATA.images[0])
    assert read_source("digits").class_names == ("a",)


@pytest.mark.parametrize(
    ("ending", "pack_bytes"), [("-idx{}-ubyte.gz", gzip.compress), (".idx{}-ubyte", bytes)]
)
def test_mnist(data, ending, pack_bytes):
    wanted, folder = random_set(5, (28, 28, 1)), made(data / "MNIST" / "raw")
    for prefix, part in {"train": wanted, "t10k": wanted.take([4])}.items():
        for name, array in {"images": part.images[..., 0], "labels": part.labels.astype(np.uint8)}.items():
            (path := folder / f"{prefix}-{name}{ending.format(array.ndim)}").write_bytes(
                pack_bytes(idx(array))
            )
    assert_same(read_source("mnist"), wanted)
    assert_same(read_source(folder.parent, "test"), wanted.take([4]))
    assert read_source(folder).kind == "mnist"
    assert read_source(shutil.copytree(folder.parent, data / "FashionMNIST")).kind is None
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"t10k-labels.*damaged"):
        read_source("mnist", "test")


@pytest.mark.parametrize("training", ["Final_Training/Images", "Training"])
def test_gtsrb_is_held_out_by_track_even_when_packed(data, training):
    root = data / "gtsrb" / "GTSRB"
    for index in range(24):
        label, track, frame = (2, 42)[index // 12], index // 3 % 4, index % 3
        path = root / training / f"{label:05}" / f"{track:05}_{frame:05}.ppm"
        save(path, np.full((20 + index, 30, 3), index, np.uint8)).with_name(f"GT-{label:05}.csv").touch()
    for number in range(2):
        save(root / "Final_Test" / "Images" / f"{number:05}.ppm", smooth(40, 41 + number))
    with pytest.raises(InputError, match=r"ship apart, as GT-final_test.csv"):
        open_source("gtsrb", "test")
    table = root.parent / "GT-final_test.csv"
    table.write_text("Filename;Width;ClassId\n00001.ppm;42;2\n00000.ppm;41;16\n")
    test = open_source("gtsrb", "test")
    table.write_text(
        "Saved by: me\nOn: a day\nFilename,Note,ClassId\n00001.ppm,a b,2.0\n00000.ppm,c d,16.0\n"
    )
    assert_same(open_source("gtsrb", "test"), test)
    assert (test.labels.tolist(), test.shape, test.kind, test.num_classes) == (
        [16, 2],
        (3, 32, 32),
        "gtsrb",
        43,
    )
    for source in (open_source(root), pack("gtsrb", "signs.beton")):
        assert (source.shape, source.kind, source.labels[-1]) == ((3, 32, 32), "gtsrb", 42)
        train, held = (
            {int(image.max()) // 3 for image in part.load().images} for part in hold_out(source, 4, 0)
        )
        assert (len(train), len(held), train & held) == (6, 2, set())
    table.write_text('\ufeffMy labels\r\nfilename, Class Id\r\n"00001.ppm", 2\r\n,\r\n')
    with pytest.raises(InputError, match=r"no label for 1 images, such as .*00000.ppm"):
        open_source("gtsrb", "test")


def test_tiny_imagenet(data):
    root, images = data / "tiny-imagenet-200", random_set(5, (64, 64, 3)).images
    for synset, image in zip(SYNSETS, images, strict=False):
        save(root / "train" / synset / "images" / f"{synset}_0.JPEG", image, format="PNG")
        (root / "train" / synset / f"{synset}_boxes.txt").touch()
    for name, image in {
        "val/images/val_0": images[3],
        "val/images/val_1": images[4],
        "test/images/0": images[0],
    }.items():
        save(root / f"{name}.JPEG", image, format="PNG")
    (root / "wnids.txt").write_text("\n".join(reversed(SYNSETS)))
    (root / "val" / "val_annotations.txt").write_text(
        f"val_0.JPEG\t{SYNSETS[0]}\t0\t0\nval_1.JPEG\t{SYNSETS[2]}\t1\t1\n"
    )
    assert_same(read_source("tiny-imagenet"), ImageSet(images[:3], range(3)))
    assert_same(read_source(root, "test"), ImageSet(images[3:], [0, 2]))
    for number in range(2):
        shutil.move(root / "val" / "images" / f"val_{number}.JPEG", made(root / "val" / SYNSETS[2 * number]))
    assert_same(read_source(root, "test"), ImageSet(images[3:], [0, 2]))
    assert open_source(root, "test").kind == open_source(root / "train").kind == "tiny-imagenet"


@pytest.mark.parametrize("labels", ["devkit", "archive", "kaggle", "sorted"])
def test_imagenet(data, labels):
    top = data / "imagenet"
    root = top / "ILSVRC/Data/CLS-LOC" if labels == "kaggle" else top
    for index, (synset, mode) in enumerate(zip(SYNSETS, ("RGB", "CMYK", "L"), strict=True)):
        picture = Image.fromarray(smooth(256, 300 + index)).convert(mode)
        save(root / "train" / synset / f"{synset}_1.JPEG", picture)
    for number, label in {1: 0, 2: 2}.items():
        folder = root / "val" / (SYNSETS[label] if labels == "sorted" else "")
        save(folder / f"ILSVRC2012_val_{number:08}.JPEG", smooth(40, 50 + number))
    if labels != "sorted":
        with pytest.raises(InputError, match="val has no labels"):
            open_source(top, "test")
    if labels == "kaggle":
        rows = (
            f"ILSVRC2012_val_00000002,{SYNSETS[2]} 1 2 3 4 \nILSVRC2012_val_00000001,{SYNSETS[0]} 1 2 3 4\n"
        )
        (top / "LOC_val_solution.csv").write_text(f"ImageId,PredictionString\n{rows}")
    elif labels != "sorted":
        kit = devkit(top)
    if labels == "archive":
        archived(kit)
    train, test = open_source("imagenet"), open_source(top, "test")
    assert (test.labels.tolist(), test.class_names, test.kind) == ([0, 2], SYNSETS, "imagenet")
    assert (train.kind, train.shape, train.store.is_plain_jpeg.tolist()) == (
        "imagenet",
        (3, 224, 224),
        [1, 0, 1],
    )
    np.testing.assert_array_equal(train.fitted(0), train.pixels(0)[16:240, 38:262])
    assert np.abs(train.pixels(1) - smooth(256, 301).astype(int)).mean() < 3


def test_imagenet_in_archives_says_what_to_do(data):
    (made(data / "train") / f"{SYNSETS[0]}.tar").touch()
    with pytest.raises(InputError, match="still in tar files"):
        open_source(data)


@pytest.mark.parametrize("keys", [("image", "label"), ("arr_0", "arr_1")])
@pytest.mark.parametrize("large", [False, True])
def test_generated_data_is_read_and_is_mapped_when_large(monkeypatch, keys, large):
    np.savez("cifar10_ddpm.npz", **dict(zip(keys, (DATA.images, DATA.labels), strict=True)))
    monkeypatch.setattr(guards, "SMALL_SET", 0 if large else 1 << 20)
    read = open_source("cifar10_ddpm.npz")
    assert (isinstance(read, LazySet), read.kind, has_split("cifar10_ddpm.npz", "test")) == (
        large,
        "cifar10",
        False,
    )
    assert_same(read.take([7, 3]), DATA.take([7, 3]))
