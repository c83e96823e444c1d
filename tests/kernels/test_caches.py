"""Triton's and numba's caches, damaged or unwritable, cost a compilation and one warning."""

import importlib
import sys

import numba
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastcore_at.kernels import fallback, make_key
from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.philox import words_reference


@pytest.fixture(autouse=True)
def _nothing_said(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())


@triton.jit
def _one(out):
    tl.store(out, 1.0)


class Compiling:
    """A kernel whose launch goes as far as it can without a GPU: through Triton's compiler and its cache."""

    binary = None

    def __getitem__(self, grid):
        def run(out):
            self.binary = triton.compile(ASTSource(_one, {"out": "*fp32"}), GPUTarget("cuda", 90, 32)).kernel

        return run


def _cut(folder, pattern):
    paths = list(folder.rglob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.filterwarnings("ignore:.*CompiledKernel.__del__")
@pytest.mark.parametrize("damage", ["_one.json", "__grp__*", "no binary", "no folder"])
def test_a_kernel_is_built_whatever_the_state_of_tritons_cache(damage, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    first, second = Compiling(), Compiling()
    launch(first, (1,), torch.zeros(1))
    assert not caplog.records
    if damage == "no folder":
        (tmp_path / "file").touch()
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    elif damage == "no binary":
        next(tmp_path.rglob("*.cubin")).unlink()
    else:
        _cut(tmp_path, damage)
    for _ in range(2):
        launch(second, (1,), torch.zeros(1))
    assert second.binary == first.binary
    assert triton.knobs.cache.dir.startswith(str(tmp_path))
    # Triton 3.8 gets over the other two by itself.
    said = caplog.text.count("TRITON_CACHE_DIR")
    assert said == 1 if damage in ("_one.json", "no folder") else said <= 1


def test_another_error_is_not_blamed_on_the_cache(caplog):
    with pytest.raises(KeyError):
        launch({}, (1,), torch.zeros(1))
    assert not caplog.records


@pytest.mark.parametrize("damage", ["*.nbi", "*.nbc", "full"])
def test_a_loop_is_compiled_whatever_the_state_of_numbas_cache(damage, tmp_path, monkeypatch, caplog):
    host = importlib.import_module("fastcore_at.kernels.host")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def compile_draw():
        return host._compiled(host.draw.signatures[0])(host.draw.py_func)

    def full(*args):
        raise OSError(28, "No space left on device")

    if damage == "full":
        monkeypatch.setattr(sys.modules["numba.core.caching"].os, "replace", full)
    else:
        compile_draw()
        _cut(tmp_path, damage)
    drawn = torch.empty(5, 4)
    compile_draw()(1, 2, 3, 9, drawn.numpy())
    assert torch.equal(drawn.long(), words_reference(make_key(1, 2), 3, 5) >> 9)
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1
