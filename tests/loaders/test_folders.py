import os
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from fastcore_at.errors import InputError
from fastcore_at.loaders import ImageSet, guards, has_split, open_source, read_source
from fastcore_at.loaders.decoding import decode, examine
from fastcore_at.loaders.folders import scan
from fastcore_at.training.splits import conform
from tests.loaders.samples import assert_same, logged, random_set, save, smooth

NAMES = ("ant, red", "café au lait", "zebra")
COLOUR = random_set(12, (8, 8, 3)).images
GREY = COLOUR[..., :1].repeat(3, axis=3)
DATA = ImageSet(np.concatenate([COLOUR[:6], GREY[6:]]), np.arange(12) // 4)


def write_clean(root, classes=(0, 1, 2)):
    for index in np.flatnonzero(np.isin(DATA.labels, classes)):
        save(root / NAMES[DATA.labels[index]] / f"p{index:02}.png", DATA.images[index])
    return root


def test_a_messy_folder_reads_as_a_clean_one(tmp_path):
    root = tmp_path / "my photos, 2024"
    a, b, c = (
        root / "Train" / name for name in ("ant, red", unicodedata.normalize("NFD", NAMES[1]), "Zebra")
    )
    rgb = [Image.fromarray(image) for image in DATA.images]
    turned = Image.Exif()
    turned[0x0112] = 6
    save(a / "p00.BMP", rgb[0])
    save(a / "P01.webp", rgb[1], lossless=True)
    save(a / "p02.JPEG", rgb[2].convert("RGBA"), format="PNG")
    save(a / "p03.png", rgb[3].rotate(90), exif=turned)
    save(b / "p04.gif", rgb[4].quantize(256))
    save(b / "p05.tif", rgb[5].rotate(90).convert("CMYK"), exif=turned)
    save(b / "p06", rgb[6].convert("L"), format="PNG")
    save(b / "p07.png", rgb[7].convert("LA"))
    save(c / "a day" / "p08.png", GREY[8, ..., 0].astype(np.uint16) * 257)
    save(c / "a day" / "p09.pgm", GREY[9, ..., 0].astype(np.uint16) * 257)
    save(c / "p10.tiff", GREY[10, ..., 0] / np.float32(255))
    (c / "p11.ppm").symlink_to(save(tmp_path / "elsewhere.ppm", rgb[11]))
    for stray in (".DS_Store", "._p00.BMP", "Thumbs.db", "notes.txt", "README"):
        (a / stray).write_bytes(b"stray")
    for hidden in (a / ".ipynb_checkpoints", a.parent / "__MACOSX", a.parent / ".trash", root / "@eaDir"):
        save(hidden / "p00.png", rgb[0])
    (a.parent / "empty").mkdir()
    (c / "loop").symlink_to(a.parent)
    os.mkfifo(c / "pipe.png")

    messy = read_source(root)
    assert_same(messy, DATA)
    assert_same(read_source(write_clean(tmp_path / "clean")), DATA)
    assert (messy.class_names, messy.skipped, messy.kind) == ((*NAMES[:2], "Zebra"), (), None)
    assert not has_split(root, "test")


@pytest.mark.parametrize("held", ["test", "VAL"])
def test_a_class_missing_from_the_test_split_keeps_the_numbers(tmp_path, held):
    write_clean(tmp_path / "set" / "train")
    write_clean(tmp_path / "set" / held, (0, 2))
    (tmp_path / "set" / held / "zebra").rename(tmp_path / "set" / held / "ZEBRA")
    wanted = DATA.take(DATA.labels != 1)
    for root in (tmp_path / "set", tmp_path):
        assert_same(read_source(root, "test"), wanted)
        assert read_source(root, "test").class_names == NAMES
    alone = open_source(tmp_path / "set" / held)
    assert_same(conform(alone, "val", (3, 8, 8), 3, NAMES), wanted)
    assert conform(alone, "val", (3, 4, 4), 3, NAMES).load().shape == (3, 4, 4)
    with pytest.raises(InputError, match="val: its class 'ZEBRA' is not in the training data"):
        conform(alone, "val", (3, 8, 8), 2, NAMES[:2])


def test_a_class_missing_from_the_training_split_is_named(tmp_path, caplog):
    write_clean(tmp_path / "train", (0, 2))
    write_clean(tmp_path / "val")
    save(tmp_path / "test" / "unlabelled.png", COLOUR[0])
    with logged(caplog, "cannot be learned: café"):
        assert_same(read_source(tmp_path), DATA.take(DATA.labels != 1))
    assert_same(read_source(tmp_path, "test"), DATA)


@pytest.mark.parametrize("names", [("2", "9", "10"), ("A", "a", "B"), ("bus", "test", "train")])
def test_class_names_that_could_mislead(tmp_path, names):
    for name, image in zip(names, COLOUR, strict=False):
        save(tmp_path / name / "0.png", image)
    data = read_source(tmp_path)
    assert data.class_names == names
    assert_same(data, ImageSet(COLOUR[:3], range(3)))


def test_unlabelled_images_are_refused_or_named(tmp_path, caplog):
    for split in ("train", "test"):
        save(tmp_path / "flat" / split / "0.png", COLOUR[0])
    with pytest.raises(InputError, match="have no labels"):
        read_source(tmp_path / "flat")
    with pytest.raises(InputError, match="a subfolder of images for each class"):
        read_source(tmp_path / "flat" / "train")
    save(write_clean(tmp_path / "set") / "cover.png", COLOUR[0])
    with logged(caplog, r"no class's folder: .*cover.png"):
        assert_same(read_source(tmp_path / "set"), DATA)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train Data", "Validation Data"),
        ("train2017", "val2017"),
        ("train/images", "valid/images"),
        ("archive/set/TRAINING", "archive/set/testing"),
    ],
)
def test_splits_as_people_spell_them(tmp_path, caplog, train, test):
    write_clean(tmp_path / train)
    write_clean(tmp_path / test, (0, 2))
    assert_same(read_source(tmp_path), DATA)
    assert_same(read_source(tmp_path, "test"), DATA.take(DATA.labels != 1))
    assert not caplog.text


def test_classes_inside_a_wrapper_and_a_class_named_like_a_split(tmp_path):
    root = write_clean(tmp_path / "download" / "PetImages")
    assert_same(read_source(tmp_path), DATA)
    (root / "zebra_train").mkdir()
    (root / "zebra").rename(root / "zebra_train" / "day 1")
    assert_same(read_source(tmp_path), DATA)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["cat/train", "cat/test", "dog/train", "dog/test"], "cat has splits of its own"),
        (["train1/cat", "train2/cat", "test/cat"], "each of train1, train2 could be its train split"),
        (["train_images", "test_images"], "have no labels"),
    ],
)
def test_an_arrangement_that_would_mislead_is_refused(tmp_path, folders, cause):
    for folder in folders:
        save(tmp_path / folder / "0.png", COLOUR[0])
    with pytest.raises(InputError, match=cause):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("folders", "warning"),
    [
        (["a/cat", "a/dog", "b/cat", "b/dog"], "taken to be a, b. If they are cat, dog"),
        (["train/day1", "train/day2", "bus/day1"], "train is taken for a split.* left out: bus"),
    ],
)
def test_an_arrangement_with_two_readings_says_which_was_taken(tmp_path, caplog, folders, warning):
    for folder in folders:
        save(tmp_path / folder / "0.png", COLOUR[0])
    with logged(caplog, warning):
        assert open_source(tmp_path).num_classes == 2


def test_links_add_no_class_and_no_image_twice(tmp_path, caplog):
    root = write_clean(tmp_path / "set")
    days = [root / "zebra" / f"day{number}" for number in range(12)]
    links = {root / "here": root, root / "up": tmp_path, root / "zebra" / "knot.txt": "knot.txt"}
    links |= {day / other.name: other for day in days for other in days} | {root / "yak": "unmounted"}
    for folder in (*days, root / "empty"):
        folder.mkdir()
    for link, target in links.items():
        link.symlink_to(target)
    (root / "zebra" / "p11.png").rename(days[0] / "p11.png")
    with logged(caplog, r"(?s)broken links .*yak.*are not classes: empty, here, up"):
        data = read_source(root)
    assert data.class_names == NAMES
    assert_same(data, DATA.take([*range(8), 11, 8, 9, 10]))


def test_small_images_are_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr("fastcore_at.loaders.folders.files.decode", None)
    data = open_source(write_clean(tmp_path))
    data.pixels(0)[:] = 0
    assert_same(data, DATA)


def test_mixed_sizes_take_the_median_side_and_stay_available(tmp_path):
    for index, size in enumerate([(16, 24), (40, 16), (64, 64)]):
        save(tmp_path / f"class{index % 2}" / f"{index}.png", smooth(*size, index))
    data = open_source(tmp_path)
    assert (data.shape, data.pixels(1).shape) == ((3, 16, 16), (64, 64, 3))
    np.testing.assert_array_equal(data.load().images[0], smooth(16, 24, 0)[:, 4:20])
    np.testing.assert_array_equal(data.take([2]).fitted(0), smooth(40, 16, 1)[12:28])
    assert read_source(tmp_path, image_size=5).shape == (3, 5, 5)


def bomb(side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(999))) + chunk(b"IEND")


def test_bad_files_are_skipped_named_and_counted(tmp_path, caplog):
    folder = write_clean(tmp_path) / NAMES[0]
    whole = save(folder / "cut.jpg", random_set(1, (64, 64, 3)).images[0]).read_bytes()
    causes = {
        "big.png": "pixels",
        "cut.jpg": "damaged",
        "empty.png": "not an image",
        "gone.png": "No such file",
    }
    causes |= {
        "huge.png": "pixels",
        "loud.tif": "outside",
        "page.jpg": "not an image",
        "phone.HEIC": "HEIC is not supported",
    }
    for name, content in {"big.png": bomb(9000), "cut.jpg": whole[:-900], "empty.png": b""}.items():
        (folder / name).write_bytes(content)
    (folder / "huge.png").write_bytes(bomb(60000))
    (folder / "page.jpg").write_text("<html>404</html>")
    (folder / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (folder / "gone.png").symlink_to("nowhere")
    save(folder / "loud.tif", np.full((8, 8), 300, np.float32))
    with logged(caplog, r"(?s)Skipped 8 of 20 images.*cut.jpg"):
        data = read_source(tmp_path)
    assert_same(data, DATA)
    for line, (name, cause) in zip(data.skipped, causes.items(), strict=True):
        assert line.startswith(f"{folder / name}: ") and cause in line


def test_a_folder_that_is_mostly_bad_or_all_black_is_refused(tmp_path):
    for name in ("a/0.png", "b/1.png", "b/2.png"):
        save(tmp_path / name, GREY[0, ..., 0].astype(np.uint16))
    with pytest.raises(InputError, match="every image is black"):
        open_source(tmp_path)
    for name in ("b/1.png", "b/2.png"):
        (tmp_path / name).write_bytes(b"")
    with pytest.raises(InputError, match="2 of its 3 images cannot be read"):
        open_source(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_turn_agrees_with_pillows_own(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / "a.jpg", smooth(16, 40), exif=exif)
    wanted = np.array(ImageOps.exif_transpose(Image.open(path)))
    np.testing.assert_array_equal(decode(path.read_bytes()), wanted)
    (shrunk, nothing), (whole, pixels) = (examine(path.read_bytes(), room) for room in (0, wanted.nbytes))
    assert shrunk[:3] == whole[:3] == (*wanted.shape[:2], orientation == 1) and nothing is None
    np.testing.assert_array_equal(pixels, wanted)


def test_a_scan_is_remembered_until_a_file_changes(tmp_path, monkeypatch, caplog):
    root, seen = write_clean(tmp_path / "set"), []
    (root / NAMES[0] / "bad.png").write_bytes(b"")
    monkeypatch.setenv("FASTCORE_AT_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(scan, "REMEMBERED_FROM", 0)
    monkeypatch.setattr(scan, "examine", lambda *arguments: seen.append(1) or examine(*arguments))
    with logged(caplog, "Skipped 1 of 13"):
        first, second = open_source(root), open_source(root)
    assert len(seen) == 13 and first.skipped == second.skipped
    assert_same(second, DATA)
    next((tmp_path / "cache").rglob("*.zip")).write_bytes(b"damaged")
    with logged(caplog, "Skipped 1 of 13"):
        open_source(root)
    (root / NAMES[2] / "p11.png").write_bytes(b"")
    with logged(caplog, "Skipped 2 of 13"):
        open_source(root)
    with pytest.raises(InputError, match=r"p11.png: it is not an image"):
        second.pixels(11)


def test_a_large_folders_fingerprint_follows_content_and_not_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(guards, "SMALL_SET", 0)
    monkeypatch.setattr(guards, "memory_limit", lambda: 1000)
    data = open_source(write_clean(tmp_path / "a"))
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert open_source(copy).fingerprint() == data.fingerprint()
    save(copy / NAMES[1] / "p05.png", COLOUR[0])
    others = open_source(copy), data.take(slice(4)), data.take([1, 0, 2, 3]), data.resized(4)
    assert len({other.fingerprint() for other in (data, *others)}) == 5
    with pytest.raises(InputError, match="too large for memory"):
        data.load()
