import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset

from fastcore_at.errors import InputError
from fastcore_at.loaders import BetonFile, ImageSet, guards, open_source, pack, read_source
from fastcore_at.loaders.beton import layout
from fastcore_at.loaders.beton.layout import Field, FieldType
from tests.loaders.samples import assert_same, random_set, save, smooth

NAMES = ("café", "b", "c", "absent")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.beton"


def test_output_equals_ffcvs_byte_for_byte(ffcv_file, expected, out):
    pack((expected["images"], expected["labels"]), out)
    assert out.read_bytes() == ffcv_file("cifar10_raw").read_bytes()


def test_an_array_field_is_described_as_ffcv_does(ffcv_file):
    theirs = ffcv_file("ndarray_image").read_bytes()[layout.HEADER.itemsize : layout.records_start(1)]
    assert layout.describe_field(Field("image", FieldType.NDARRAY, (3, 32, 32), "|u1")) == theirs


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(6, 5, 3), (8, 8, 1), (3, 3, 3), (3, 8, 8), (1, 9, 4), (7, 6, 13)])
def test_round_trip_is_exact_without_the_sidecar(out, shape, dtype):
    data = random_set(shape=shape, dtype=dtype)
    assert_same(pack(data, out), data)
    out.with_suffix(".beton.json").unlink()
    assert_same(read_source(out), data)
    is_rgb = dtype == np.uint8 and shape[2] == 3
    assert BetonFile(out).fields["image"].type is (FieldType.RGB_IMAGE if is_rgb else FieldType.NDARRAY)


@pytest.mark.parametrize(("count", "shape"), [(700, (32, 32, 3)), (2, (900, 900, 3)), (2, (1, 70000, 3))])
def test_no_sample_crosses_a_page(out, count, shape):
    data = random_set(count, shape)
    pack(data, out)
    assert_same(read_source(out), data)
    content = out.read_bytes()
    header = np.frombuffer(content, layout.HEADER, 1)[0]
    table = np.frombuffer(content[header["table"] :], layout.ALLOCATION)
    assert (table["pointer"] % header["page_size"] + table["length"] <= header["page_size"]).all()
    assert header["table"] % header["page_size"] == 0


@pytest.mark.parametrize("image_size", [None, 4])
def test_the_sidecar_carries_names_and_kind(out, image_size):
    pack(random_set(class_names=NAMES, kind="cifar10"), out)
    data = read_source(out, image_size=image_size)
    assert (data.class_names, data.kind, data.num_classes) == (NAMES, "cifar10", 4)


def test_a_stale_sidecar_is_not_believed(out, tmp_path):
    data = random_set(class_names=NAMES, kind="cifar10")
    pack(data, out)
    pack(ImageSet(255 - data.images, data.labels), tmp_path / "other.beton")
    (tmp_path / "other.beton").replace(out)
    with pytest.warns(UserWarning, match="describes other data"):
        other = read_source(out)
    assert (other.class_names, other.kind) == (None, None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3}, "format version 1 or 2"),
        ({"class_names": "abc"}, "list of strings"),
        ({"class_names": ["a"]}, "past the 1 class names"),
        ({"kind": ["mnist"]}, "kind must be"),
        ({"groups": [0.5]}, "whole numbers"),
        ({"groups": [2**70] * 12}, "whole numbers"),
        ({"class_names": ["a", "b", "\ud800"]}, "not valid Unicode"),
        ({"groups": [0]}, "1 group numbers"),
        (None, "not valid JSON"),
    ],
)
def test_a_bad_sidecar_is_refused(out, change, cause):
    pack(random_set(), out)
    sidecar = out.with_suffix(".beton.json")
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | change) if change else "{")
    with pytest.raises(InputError, match=cause):
        read_source(out)


def test_an_npz_split_packs_into_a_new_folder_and_is_known_by_name(tmp_path):
    data = random_set(20, (32, 32, 3), classes=10)
    np.savez(tmp_path / "a.npz", x_test=data.images, y_test=data.labels)
    out = tmp_path / "new" / "cifar10.beton"
    pack(tmp_path / "a.npz", out, "test")
    assert_same(read_source(out), data)
    assert read_source(out).kind == read_source(out, image_size=8).kind == "cifar10"
    assert pack(out, tmp_path / "small.beton", image_size=8).shape == (3, 8, 8)


def test_refusals_leave_everything_as_it_was(out, tmp_path):
    pack(random_set(), out)
    (tmp_path / "link.beton").symlink_to(out)
    (tmp_path / "folder.beton").mkdir()
    before = sorted(tmp_path.iterdir()), out.read_bytes()
    for arguments, cause in [
        ((tmp_path / "link.beton", out), "the source itself"),
        ((out, tmp_path / "test.beton", "test"), "no test split"),
        ((out, tmp_path / "out.npz"), "must end in .beton"),
        ((out, tmp_path / "folder.beton"), "folder.beton: it is a folder"),
    ]:
        with pytest.raises(InputError, match=cause):
            pack(*arguments)
    assert (sorted(tmp_path.iterdir()), out.read_bytes()) == before


# A limit on file size fails a write as a full disk does.
MISHAPS = {
    "full": ("resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20,) * 2)", "out.beton: File too large"),
    "full at the sidecar": ("resource.setrlimit(resource.RLIMIT_FSIZE, (7 << 20,) * 2)", "File too large"),
    "read-only": ("os.chmod('.', 0o555); os.getuid() or os.setuid(65534)", "out.beton: Permission denied"),
    "Ctrl-C": ("stop = signal.SIGINT", "KeyboardInterrupt"),
    "killed": ("stop = signal.SIGKILL", ""),
}
PACKER = """
import os, resource, signal, sys
import numpy as np
from fastcore_at.loaders import ImageSet, pack, packing

def encode(encoder, part, encode=packing.Encoder.encode):
    if stop and part.start > 900:
        os.kill(os.getpid(), stop)
    return encode(encoder, part)

stop, packing.Encoder.encode = None, encode
data = ImageSet(np.ones((1000, 32, 32, 3), np.uint8), np.zeros(1000), ("a" * (8 << 20),))
{}
pack(data, "out.beton", workers=1)
assert not {{"torch", "numba"}} & sys.modules.keys()
"""


def packed_in_child(folder, mishap):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", PACKER.format(mishap)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_mishap_keeps_the_old_files_and_leaves_nothing_that_opens(out, mishap):
    pack(random_set(class_names=NAMES), out)
    before = {path: path.read_bytes() for path in out.parent.iterdir()}
    child = packed_in_child(out.parent, MISHAPS[mishap][0])
    out.parent.chmod(0o700)
    assert child.returncode and MISHAPS[mishap][1] in child.stderr
    assert all(path.read_bytes() == content for path, content in before.items())
    left = set(out.parent.iterdir()) - before.keys()
    assert bool(left) == (mishap == "killed")
    for path in left:
        with pytest.raises(InputError, match=r"not a \.beton file"):
            BetonFile(path)


def test_packing_imports_neither_torch_nor_numba(out):
    assert packed_in_child(out.parent, "").stderr == "" and len(BetonFile(out)) == 1000


def test_a_sidecar_of_version_1_is_still_believed(out):
    data = random_set()
    pack(data, out)
    old = {"format_version": 1, "fingerprint": data.fingerprint(), "class_names": NAMES, "kind": "cifar10"}
    out.with_suffix(".beton.json").write_text(json.dumps(old))
    assert open_source(out, image_size=4).class_names == NAMES
    out.with_suffix(".beton.json").write_text(json.dumps(old | {"fingerprint": "0"}))
    with pytest.warns(UserWarning, match="describes other data"):
        assert open_source(out).class_names is None


@pytest.fixture
def photos(tmp_path):
    for index, (name, size) in enumerate(
        {"a/0.jpg": (40, 60), "a/1.png": (90, 30), "b/2.jpg": (80, 120)}.items()
    ):
        save(tmp_path / "photos" / name, smooth(*size, index))
    return tmp_path / "photos"


def test_a_folder_keeps_its_sizes_and_pixels(photos, out):
    packed, source = pack(photos, out), open_source(photos)
    assert packed.store.sizes.tolist() == [[40, 60], [90, 30], [80, 120]]
    assert packed.class_names == ("a", "b") and not packed.store.is_jpeg.any()
    assert_same(packed, source)


def test_jpeg_files_are_copied_unless_they_must_change(photos, out):
    packed, source = pack(photos, out, jpeg=True, max_side=60), open_source(photos)
    assert packed.store.sizes.tolist() == [[40, 60], [60, 20], [40, 60]] and packed.store.is_jpeg.all()
    assert bytes(packed.store.jpeg(0)) == (photos / "a/0.jpg").read_bytes()
    for index in (1, 2):
        wanted = Image.fromarray(source.pixels(index)).resize(packed.pixels(index).shape[1::-1])
        assert np.abs(packed.pixels(index) - np.array(wanted, int)).mean() < 3
    low = pack(photos, out.with_stem("low"), quality=5)
    assert len(low.store.jpeg(0)) < len(packed.store.jpeg(0))


def test_the_file_does_not_depend_on_the_workers(out):
    data = random_set(400, (32, 32, 3))
    pack(data, out, jpeg=True, workers=1)
    pack(data, out.with_stem("three"), jpeg=True, workers=3)
    assert out.read_bytes() == out.with_stem("three").read_bytes()


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((6, 5, 1), {"jpeg": True}, "8-bit RGB"),
        ((6, 5, 3), {"quality": 0}, "from 1 to 100"),
        ((6, 5, 3), {"max_side": 0}, "max_side must be"),
        ((6, 5, 3), {"workers": 0}, "at least 1"),
    ],
)
def test_bad_options_write_nothing(out, shape, options, cause):
    with pytest.raises(InputError, match=cause):
        pack(random_set(shape=shape), out, **options)
    assert not list(out.parent.iterdir())


def test_a_set_larger_than_memory_is_streamed(out, monkeypatch):
    class Plain(Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            return np.full((128, 128, 3), index % 251, np.uint8), index % 3

    monkeypatch.setattr(guards, "SMALL_SET", 1 << 20)
    monkeypatch.setattr(guards, "memory_limit", lambda: 1 << 20)
    tracemalloc.start()
    try:
        packed = pack(Plain(), out, workers=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < packed.nbytes / 5
    assert [packed.pixels(index).max() for index in (0, 500, 999)] == [0, 249, 246]
    assert packed.labels.tolist() == [index % 3 for index in range(1000)]


@pytest.mark.extras
@pytest.mark.parametrize(("options", "tolerance"), [({}, 0), ({"jpeg": True}, 3)])
def test_real_ffcv_reads_a_packed_folder(tmp_path, out, options, tolerance):
    from ffcv.loader import Loader

    for index, (name, mode) in enumerate(
        {"0.jpg": "RGB", "1.jpg": "L", "2.jpg": "CMYK", "3.png": "RGB"}.items()
    ):
        save(tmp_path / "set" / str(index % 2) / name, Image.fromarray(smooth(48, 64, index)).convert(mode))
    pack(tmp_path / "set", out, **options)
    threads = torch.get_num_threads()
    try:
        [(images, labels)] = Loader(str(out), batch_size=4, num_workers=1)
    finally:
        torch.set_num_threads(threads)  # ffcv changes it for the whole process.
    wanted = read_source(tmp_path / "set")
    assert labels.ravel().tolist() == wanted.labels.tolist()
    assert np.abs(images.numpy() - wanted.images.astype(int)).mean(axis=(1, 2, 3)).max() <= tolerance
