"""Checkpoints that are cut, damaged, forged or hold code. Each is refused by name, and nothing in it runs."""

import contextlib
import dataclasses
import errno
import os
import pickle
import random
import resource
import tarfile
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import fastcore_at as fat
from fastcore_at.models import build_model
from fastcore_at.models.checkpoint import Card, save_checkpoint
from fastcore_at.models.export import export

CARD = Card("resnet8", "", 4, [], [3, 8, 8], [], [], 0.03, "linf", "law", "")
WRITERS = {
    "zip": torch.save,
    "old": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "theirs.pt"


@pytest.fixture
def state():
    return build_model("resnet8", 4).state_dict()


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def capped_memory():
    """1 GiB more than the process has now."""
    return limited(
        resource.RLIMIT_AS,
        int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**30,
    )


def assert_refused(file, cause, model="resnet8"):
    with capped_memory(), pytest.raises(fat.InputError, match=f"{file.name}.*({cause})"):
        fat.load(file, model=model)


@pytest.mark.parametrize("style", WRITERS)
def test_a_cut_file_is_refused_and_a_damaged_one_never_ends_in_a_traceback(style, file):
    WRITERS[style]((model := nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))).state_dict(), file)
    whole, draw, refused = file.read_bytes(), random.Random(0), 0
    for end in [*range(12), *draw.sample(range(len(whole)), 40)]:
        file.write_bytes(whole[:end])
        assert_refused(file, "cut short", model)
    for _ in range(80):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] = draw.randrange(256)
        file.write_bytes(damaged)
        try:
            with capped_memory():
                fat.load(file, model=model, normalization="none")
        except fat.InputError:
            refused += 1
    assert refused > 15


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def in_tar(content, path):
    path.with_name("member").write_bytes(pickle.dumps(content, 2))
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name in ("storages", "tensors", "pickle"):
            archive.add(path.with_name("member"), name)


@pytest.mark.parametrize(
    "write, cause",
    [
        (WRITERS["zip"], "holds code"),
        (WRITERS["old"], "holds code"),
        (lambda content, path: torch.save(content, path, pickle_protocol=5), "not a safetensors file"),
        (lambda content, path: path.write_bytes(pickle.dumps(content, 2)), "holds code"),
        (in_tar, "not a safetensors file"),
    ],
    ids=["zip", "old", "protocol 5", "bare pickle", "tar"],
)
def test_a_file_runs_no_code(write, cause, file, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker = str(file.with_name("sprung"))
    inner = pickle.dumps(Call(os.mkdir, marker))
    for payload in (
        Call(open, marker, "w"),
        Call(exec, f"open({marker!r}, 'w')"),
        Call(pickle.loads, inner),
        Call(torch.storage._load_from_bytes, inner),
    ):
        write({"net": {"weight": torch.ones(1)}, "note": payload}, file)
        assert_refused(file, cause)
        assert not file.with_name("sprung").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_programs_are_refused_as_such(file):
    torch.jit.save(torch.jit.script(nn.Linear(2, 2)), file)
    assert_refused(file, "TorchScript")
    torch.export.save(
        torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), file := file.with_suffix(".pt2")
    )
    assert_refused(file, "torch.export program.*Name the run")


def test_a_zip_bomb_is_not_unpacked_and_a_compressed_checkpoint_is(file, state):
    def compress(content):
        torch.save(content, loose := file.with_name("loose.pt"))
        with (
            zipfile.ZipFile(loose) as old,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))

    compress(state)
    assert torch.equal(fat.load(file, model="resnet8").conv1.weight, state["conv1.weight"])
    compress({"weight": torch.zeros(100 * 2**20, dtype=torch.uint8)})
    assert_refused(file, "claims to hold")


@pytest.mark.parametrize(
    "head, cause",
    [
        (lambda: torch.zeros(1).expand(10**9, 64), "claims to hold"),
        (lambda: Call(torch.Tensor, 10**7, 64), "claims to hold|more memory"),
        (lambda: torch.zeros(10**9, 0), "has shape"),
        (lambda: torch.zeros(10**6, 1), "has shape"),
        (lambda: Call(bytearray, 10**15), "more memory"),
        (lambda: torch.zeros(4, 64).to_sparse(), "sparse"),
        (lambda: torch.zeros(4, 64, device="meta"), "meta"),
        (lambda: torch.zeros(4, 64, dtype=torch.int8), "not real numbers"),
        (lambda: torch.zeros(4, 64, dtype=torch.complex64), "not real numbers"),
    ],
    ids=["strides of 0", "made", "empty", "thin", "bytes", "sparse", "meta", "int8", "complex"],
)
def test_absurd_tensors_are_refused(head, cause, file, state):
    torch.save(state | {"linear.weight": head()}, file)
    assert_refused(file, cause)


@pytest.mark.parametrize(
    ("claim", "cause"),
    [
        ({"model": "wrn-994-10"}, "far more weights"),
        ({"model": "torchvision:vit_h_14"}, "far more weights"),
        ({"model": "resnet50", "num_classes": 10**5}, "far more weights"),
        ({"num_classes": 10**9}, "impossible model"),
        ({"num_classes": 10**15}, "not a model checkpoint"),
    ],
    ids=str,
)
def test_a_small_file_cannot_name_a_huge_model(claim, cause, file, state):
    if library := claim.get("model", "").rpartition(":")[0]:
        # Before the memory is capped.
        pytest.importorskip(library)
    save_checkpoint(file, state, dataclasses.replace(CARD, **claim))
    assert_refused(file, cause, model=None)


def test_export_refuses_absurd_images(file, state):
    save_checkpoint(file, state, dataclasses.replace(CARD, shape=[3, 30_000, 30_000]))
    with capped_memory(), pytest.raises(fat.InputError, match=file.name):
        export(file, file.with_suffix(".pt2"))


def test_an_export_with_no_room_keeps_the_older_file(file, state):
    save_checkpoint(file, state, CARD)
    (out := file.with_suffix(".pt2")).write_bytes(b"older")
    with pytest.raises(OSError, match=os.strerror(errno.EFBIG)), limited(resource.RLIMIT_FSIZE, 100_000):
        export(file, out)
    assert out.read_bytes() == b"older" and set(file.parent.iterdir()) == {file, out}
