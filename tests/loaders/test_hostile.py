"""Small files that claim absurd sizes, and files that try to run code."""

import contextlib
import gzip
import io
import os
import pickle
import re
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from fastcore_at.errors import InputError
from fastcore_at.loaders import guards, machine, open_source, pack, read_source
from fastcore_at.loaders.beton.layout import JPEG_MODE, Field, FieldType
from fastcore_at.loaders.folders import scan
from tests.loaders import published
from tests.loaders.confined import MIB, confined
from tests.loaders.samples import IMAGE, LABEL, build_beton, random_set, raw, save, smooth

SIDE, ZEROS = 60000, bytes(MIB)
DEVKIT = "ILSVRC2012_devkit_t12"


def image_bomb(kind, side=SIDE):
    Image.fromarray(smooth(8, 8)).save(stream := io.BytesIO(), kind.split()[0])
    content = bytearray(stream.getvalue())
    if kind == "PNG":
        struct.pack_into(">II", content, 16, side, side)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    elif kind == "JPEG":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, side, side)
    elif kind == "GIF":
        struct.pack_into("<HH", content, 6, side, side)
    elif kind == "GIF frame":
        struct.pack_into("<HH", content, content.index(b",\0\0\0\0\x08\0\x08\0") + 5, side, side)
    else:
        for tag in (256, 257):
            struct.pack_into("<I", content, content.index(struct.pack("<HHI", tag, 4, 1)) + 8, side)
    return bytes(content)


def written(path, content):
    published.made(path.parent)
    path.write_bytes(content)
    return path


def in_folder(root, content=b""):
    save(root / "a" / "0.png", smooth(8, 8))
    return written(root / "a" / "1.png", content).parents[1]


def in_parquet(root, content=b"", labels=(0,), **options):
    table = pa.table({"img": [{"bytes": content}] * len(labels), "label": labels})
    parquet.write_table(table, root / "a.parquet", **options)
    return root / "a.parquet"


def in_beton(root, content, side=8):
    return build_beton(root / "a.beton", [IMAGE, LABEL], [((JPEG_MODE, side, side, content), 0)])


def in_npz(root, key, shape, dtype="|u1", mebibytes=0, method=zipfile.ZIP_DEFLATED):
    arrays = {"x": np.zeros((2, 8, 8, 3), np.uint8), "y": np.arange(2)}
    np.savez(root / "a.npz", **{name: array for name, array in arrays.items() if name != key})
    with (
        zipfile.ZipFile(root / "a.npz", "a", method, compresslevel=1) as archive,
        archive.open(f"{key}.npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
        member.writelines([ZEROS] * mebibytes)
    return root / "a.npz"


def replaced(folder, file, content):
    written(folder / file, content)
    return folder


def grown(source, file):
    os.truncate(file, 2 << 30)
    return source


def in_batch(root, content):
    return replaced(published.cifar100_pickle(root), "train", content)


def in_svhn(root, size):
    packed = zlib.compress(struct.pack("<II", 14, size) + ZEROS)
    content = bytes(124) + b"\0\1IM" + struct.pack("<II", 15, len(packed)) + packed
    return written(root / "train_32x32.mat", content)


def in_devkit(root, content):
    published.archived((folder := published.imagenet_val(root)) / DEVKIT)
    return replaced(folder, f"{DEVKIT}.tar.gz", content)


def unfolding(kind):
    nest = kind([0])
    for _ in range(12):
        nest = kind([nest] * 10)
    return nest


def endless_link(root):
    (in_folder(root) / "a" / "1.png").unlink()
    (root / "a" / "1.png").symlink_to("/dev/zero")
    return root


def with_sidecar(root):
    pack(random_set(), root / "a.beton")
    return root / "a.beton", root / "a.beton.json"


PIXELS, MEMORY = "over 67,108,864 pixels", "too large for memory"
BOMBS = {
    f"{kind} of {side} {put.__name__}": (
        lambda root, k=kind, s=side, p=put: p(root, image_bomb(k, s)),
        PIXELS,
    )
    for kind in ("PNG", "JPEG", "GIF", "GIF frame", "TIFF")
    for side in (9000, SIDE)
    for put in (in_folder, in_parquet)
} | {
    "JPEG in a beton": (lambda root: in_beton(root, image_bomb("JPEG")), "claims 60000x60000"),
    "JPEG and its record": (lambda root: in_beton(root, image_bomb("JPEG"), SIDE), PIXELS),
    "PNG in a beton": (lambda root: in_beton(root, image_bomb("PNG")), "damaged JPEG"),
    "beton array": (
        lambda root: build_beton(
            root / "a.beton", [Field("image", FieldType.NDARRAY, (2**40,) * 3), LABEL], [(b"1", 0)]
        ),
        "size does not match",
    ),
    "beton label": (
        lambda root: build_beton(root / "a.beton", [IMAGE, LABEL], [(raw(smooth(2, 2)), 2**31)]),
        "limit is 1,048,576 classes",
    ),
    "parquet label": (lambda root: in_parquet(root, image_bomb("PNG", 8), [2**31]), "1,048,576 classes"),
    "parquet of long labels": (lambda root: in_parquet(root, labels=["a" * 1000]), "must hold class numbers"),
    "parquet of repeats": (
        lambda root: in_parquet(root, ZEROS * 4, [0] * 64, compression="zstd"),
        "not an image",
    ),
    "huge image file": (lambda root: grown(in_folder(root), root / "a" / "1.png"), "limit .* is 1.0 GiB"),
    "endless image file": (endless_link, "a device"),
    "huge sidecar": (lambda root: grown(*with_sidecar(root)), "limit .* is 64.00 MiB"),
    "npz header": (lambda root: in_npz(root, "x", (2**40, 32, 32, 3)), "does not hold"),
    "npz of zeros": (lambda root: in_npz(root, "x", (257, 1024, 1024), mebibytes=257), MEMORY),
    "npz of labels": (lambda root: in_npz(root, "y", (64 * MIB,), mebibytes=64), MEMORY),
    "npz of empty images": (lambda root: in_npz(root, "x", (2**60, 0, 0)), MEMORY),
    "npz of empty names": (
        lambda root: in_npz(root, "class_names", (2**40,), "<U0"),
        "not one name for each",
    ),
    "npz in bzip2": (lambda root: in_npz(root, "x", (0,), method=zipfile.ZIP_BZIP2), "not compressed as"),
    "idx header": (
        lambda root: replaced(
            published.mnist(root), "train-images-idx3-ubyte", struct.pack(">4I", 0x803, 9, SIDE, SIDE)
        ),
        MEMORY,
    ),
    "idx of zeros": (
        lambda root: replaced(
            published.mnist(root, ".gz"),
            "train-labels-idx1-ubyte.gz",
            gzip.compress(struct.pack(">2I", 0x801, 200 * MIB)) + gzip.compress(ZEROS) * 200,
        ),
        MEMORY,
    ),
    "pickle memo": (lambda root: in_batch(root, b"\x80\x02}r\xff\xff\xff\x0f."), "damaged"),
    "pickle length": (lambda root: in_batch(root, b"\x80\x05\x96" + struct.pack("<Q", 2**32)), "damaged"),
    "pickle of nested labels": (
        lambda root: in_batch(
            root, pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "fine_labels": unfolding(list)})
        ),
        "damaged",
    ),
    "pickle of a nested key": (
        lambda root: in_batch(root, b"}" + pickle.dumps(unfolding(tuple), 2)[2:-1] + b"Ns."),
        "not text",
    ),
    "huge batch": (
        lambda root: grown(folder := published.cifar10_binary(root), folder / "data_batch_1.bin"),
        MEMORY,
    ),
    "matlab header": (lambda root: in_svhn(root, 2**32 - 1), MEMORY),
    "matlab of more than it claims": (lambda root: in_svhn(root, 64), "not of the size"),
    "devkit of zeros": (lambda root: in_devkit(root, gzip.compress(ZEROS) * 10_000), "unpacks to over"),
}


def test_absurd_sizes_are_refused_in_little_memory(tmp_path):
    sources = [
        (write(published.made(tmp_path / name)), "test" if "devkit" in name else "train")
        for name, (write, _) in BOMBS.items()
    ]
    messages, peak = confined("refusals", sources=sources)
    unexpected = {
        name: message
        for (name, (_, cause)), message in zip(BOMBS.items(), messages, strict=True)
        if not re.search(cause, message)
    }
    assert not unexpected and peak < 512


@pytest.fixture
def marker(tmp_path):
    """What each payload would make if it ran."""
    yield tmp_path / "marker"
    assert not (tmp_path / "marker").exists()


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("file", ["train", "meta"])
def test_a_pickle_cannot_run_code(tmp_path, marker, protocol, file):
    content = pickle.dumps({"data": Payload(marker)}, protocol)
    with pytest.raises(InputError, match=rf"{file}: it asks for posix.mkdir"):
        read_source(replaced(published.cifar100_pickle(tmp_path), file, content))
    pickle.loads(content)
    marker.rmdir()


def test_a_pickled_array_cannot_hold_pointers(tmp_path):
    sound = pickle.dumps({"data": np.full((1, 3072), 65, np.uint64), "fine_labels": [0]}, 3)
    with pytest.raises(InputError, match="not of plain numbers"):
        read_source(in_batch(tmp_path, sound.replace(b"\0u8", b"\0O8")))


@pytest.mark.parametrize("key", ["x", "y", "class_names"])
def test_an_npz_file_cannot_run_code(tmp_path, marker, key):
    arrays = {"x": np.zeros((1, 8, 8), np.uint8), "y": [0], key: np.array([Payload(marker)])}
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=f"{key} holds pickled objects"):
        read_source(tmp_path / "a.npz")


def test_a_beton_descriptor_cannot_run_code(tmp_path, marker):
    field = Field("image", FieldType.NDARRAY, (1, 1), f"__import__('os').mkdir('{marker}')")
    with pytest.raises(InputError, match="plain numbers"):
        read_source(build_beton(tmp_path / "a.beton", [field, LABEL], [(b"1", 0)]))


def test_postscript_never_reaches_ghostscript(tmp_path, marker, monkeypatch):
    written(tmp_path / "bin" / "gs", f"#!/bin/sh\n: > {marker}\n".encode()).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr("PIL.EpsImagePlugin.gs_binary", None)
    Image.new("L", (8, 8)).save(stream := io.BytesIO(), "EPS")
    assert "not an image" in read_source(in_folder(tmp_path / "set", stream.getvalue())).skipped[0]
    for put in (in_parquet, in_beton):
        with pytest.raises(InputError, match=r"not an image|damaged JPEG"):
            read_source(put(tmp_path, stream.getvalue()))
    assert not marker.exists()
    with contextlib.suppress(OSError):
        Image.open(stream).load()
    marker.unlink()


def test_a_remembered_scan_is_checked_and_cannot_run_code(tmp_path, marker, monkeypatch):
    monkeypatch.setenv("FASTCORE_AT_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(scan, "REMEMBERED_FROM", 0)
    wanted = read_source(folder := in_folder(tmp_path / "set"))
    sound = (memo := next(tmp_path.rglob("*.zip"))).read_bytes()
    flips = (sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(0, len(sound), 3))
    for content in (pickle.dumps(Payload(marker)), *flips):
        memo.write_bytes(content)
        found = read_source(folder)
        assert (found.fingerprint(), found.skipped) == (wanted.fingerprint(), wanted.skipped)


def test_the_devkit_is_never_unpacked(tmp_path, marker):
    kit, stream = published.devkit(tmp_path / "kit"), io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        archive.add(kit, DEVKIT)
        for name in (str(marker), "../marker"):
            archive.addfile(tarfile.TarInfo(name))
    assert open_source(in_devkit(tmp_path, stream.getvalue()), "test").labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/", {"memory.max": 2**30, "cpu.max": "50000 100000"}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 2**30, "job/cpu.max": "9 10"}),
        (
            "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/",
            {"memory/memory.limit_in_bytes": 2**30, "cpu/cpu.cfs_quota_us": 10, "cpu/cpu.cfs_period_us": 10},
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, memberships, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(machine, "_MEMBERSHIPS", written(tmp_path / "cgroup", memberships.encode()))
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    assert machine.memory_limit.__wrapped__() > 2**29 and machine.cores() == 64
    for name, value in files.items():
        written(tmp_path / name, f"{value}\n".encode())
    assert (machine.memory_limit.__wrapped__(), machine.cores()) == (2**29, 1)


def test_a_set_that_this_container_cannot_hold_streams_under_the_same_fingerprint(tmp_path, monkeypatch):
    data = random_set(12, (32, 32, 3))
    np.savez(tmp_path / "a.npz", x=data.images, y=data.labels)
    monkeypatch.setattr(guards, "memory_limit", lambda: data.nbytes - 1)
    assert open_source(tmp_path / "a.npz").fingerprint() == data.fingerprint()
