"""Broken kernels are caught: by the proof at first use, and by the build check."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels import launch, sgd_average, uniform_init
from fastcore_at.kernels.fallback import FastPathError
from fastcore_at.kernels.operator import OPERATORS, Operator
from fastcore_at.kernels.proof import full_precision, prove
from tests.support.builds import check_build

numbers = itertools.count()


@triton.jit
def doubling_kernel(x, out, size, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size, 0.0)
    tl.store(out + at, 2 * values + 0 * tl.sum(values), at < size)


def doubling(fault):
    def reference(x: Tensor) -> Tensor:
        return 2 * x

    def on_triton(x):
        out = torch.zeros_like(x)
        launch.launch(
            doubling_kernel,
            (1,),
            x,
            out,
            len(x) - (fault == "short"),
            BLOCK=96 if fault == "unbuildable" else 128,
        )
        return out + 1e-6 * torch.rand_like(out) if fault == "unsteady" else out

    return Operator(f"doubling_{next(numbers)}", reference=reference, triton=on_triton, fake=torch.empty_like)


@pytest.mark.triton
@pytest.mark.parametrize(
    "fault, cause", [("short", "errs by"), ("unsteady", "different results"), ("unbuildable", "doubling")]
)
def test_a_broken_kernel_is_an_error_when_strict(fault, cause, device):
    x = torch.rand(100, device=device) + 1
    assert torch.equal(doubling(None)(x), 2 * x)
    with pytest.raises(FastPathError, match=cause):
        doubling(fault)(x)


@pytest.mark.triton
def test_a_broken_kernel_gives_way_and_says_so_once(device, lenient, caplog):
    broken = doubling("short")
    for size in (100, 100, 50):
        x = torch.rand(size, device=device) + 1
        assert torch.equal(broken(x), 2 * x)
    assert len(caplog.records) == 1
    assert "errs by" in caplog.text


@pytest.mark.triton
def test_a_rate_of_zero_does_not_hide_a_broken_optimiser(device, monkeypatch):
    monkeypatch.setattr(OPERATORS["sgd_average"], "triton", lambda *args: None)
    weights, gradient, velocity = torch.zeros(3, 77, device=device)
    with pytest.raises(FastPathError, match="errs by"):
        sgd_average(weights, gradient, velocity, weights.new_zeros(3))


@pytest.mark.triton
def test_a_new_stream_needs_no_new_proof(device):
    x = torch.rand(2, 9, device=device)
    uniform_init(x, 0.1, stream=0)
    with launch.recording() as launches:
        uniform_init(x, 0.1, stream=1)
    assert len(launches) == 1


def test_full_precision_turns_tf32_off_and_back_for_those_who_read_it():
    torch.set_float32_matmul_precision("high")
    try:
        with full_precision():
            assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_build_check_catches_a_spill():
    x = torch.empty(2**14, device="meta")
    with launch.recording() as launches:
        launch.launch(doubling_kernel, (1,), x, x, 2**14, BLOCK=2**14, num_warps=1)
    with pytest.raises(AssertionError, match="spills"):
        check_build(launches[0], 90)


def test_a_result_at_the_edge_of_fp16_may_round_either_way():
    def stock(x, y, z):
        return x * y + z

    def rounded_once(*args):
        return stock(*(arg.float() for arg in args)).half()

    args = torch.tensor([[431, 1], [152, 2], [12, 3]], dtype=torch.float16).unbind()
    assert stock(*args)[0].isfinite() and rounded_once(*args)[0].isinf()
    prove(rounded_once, stock, args)
    with pytest.raises(FastPathError, match="errs by"):
        prove(lambda *args: rounded_once(*args) * torch.inf, stock, args)
