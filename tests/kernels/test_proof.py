"""Broken kernels are caught: by the proof at first use, and by the build check."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcore_at.kernels import (
    gather_batch,
    launch,
    lipschitz_ratio,
    plane_step,
    sgd_average,
    sign_step,
    uniform_init,
)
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
@pytest.mark.parametrize("zero", ["step", "steps", "eps", "epsilons", "scale"])
def test_a_distance_of_zero_does_not_hide_a_body_that_never_moves(zero, device, monkeypatch):
    operator = OPERATORS["random_start" if zero == "scale" else "linf_step"]
    monkeypatch.setattr(operator, "triton", lambda point, *_: point.clone())
    monkeypatch.setattr(operator, "_trusted", {})
    x = torch.rand(3, 13, device=device)
    amount = x.new_zeros(()) if zero in ("steps", "epsilons") else 0.0
    step, eps = (amount, 0.1) if zero.startswith("step") else (0.1, amount)
    with pytest.raises(FastPathError, match="errs by"):
        uniform_init(x, 0.0) if zero == "scale" else sign_step(x, x - 0.5, x, step, eps)


@pytest.mark.triton
def test_equal_logits_do_not_hide_a_broken_ratio(device, monkeypatch):
    operator = OPERATORS["lipschitz_ratio"]
    monkeypatch.setattr(operator, "triton", lambda z, _, *rest: operator.reference(z, z, *rest))
    rows, (x, other) = torch.ones(3, 11, device=device), torch.rand(2, 3, 4, device=device)
    with pytest.raises(FastPathError, match="errs by"):
        lipschitz_ratio(rows, rows, rows, rows, x, other)


@pytest.mark.triton
def test_the_proof_runs_the_build_that_a_misaligned_call_gets(device):
    weights, average = (torch.rand(80, device=device)[offset : offset + 71] for offset in (1, 2))
    with launch.recording() as launches:
        sgd_average(weights, average=average, blend=weights.new_ones(1))
    alignments = [tuple(t.data_ptr() % 16 for t in launch.tensors_in(each.args)) for each in launches]
    assert len(alignments) > 1 and set(alignments) == {(4, 8, 0)}


@pytest.mark.triton
def test_proofs_ignore_the_default_type(device):
    x = torch.rand(2, 77, device=device)
    torch.set_default_dtype(torch.float64)
    try:
        with launch.recording() as launches:
            plane_step(x, x, x[:, 0])
            sgd_average(x[0], average=x[1], blend=x.new_ones(1))
    finally:
        torch.set_default_dtype(torch.float32)
    assert {t.dtype for each in launches for t in launch.tensors_in(each.args)} == {torch.float32}


@pytest.mark.triton
def test_the_proof_does_not_copy_a_resident_set(device, monkeypatch):
    images, operator, seen = torch.rand(9, 2, 5, 3, device=device), OPERATORS["gather_batch"], []
    reference = operator.reference
    monkeypatch.setattr(operator, "reference", lambda *args: seen.append(args[0]) or reference(*args))
    gather_batch(images, torch.arange(2, device=device))
    assert {each.data_ptr() for each in seen} == {images.data_ptr()}


@pytest.mark.triton
def test_a_new_stream_needs_no_new_proof(device):
    x = torch.rand(2, 9, device=device)
    uniform_init(x, 0.1, stream=0)
    with launch.recording() as launches:
        uniform_init(x, 0.1, stream=1)
    assert len(launches) == 1


BACKENDS = torch.backends
SWITCHES = (
    BACKENDS.cuda.matmul,
    BACKENDS.cudnn.conv,
    BACKENDS.cudnn.rnn,
    BACKENDS.mkldnn.matmul,
    BACKENDS.mkldnn.conv,
)
SETTINGS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "older matmul": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "older cudnn": lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
    "all": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "cudnn": lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
    "mkldnn": lambda: setattr(BACKENDS.mkldnn.conv, "fp32_precision", "bf16"),
}


def precisions():
    found = [switch.fp32_precision for switch in SWITCHES]
    older = (
        torch.get_float32_matmul_precision,
        lambda: BACKENDS.cuda.matmul.allow_tf32,
        lambda: BACKENDS.cudnn.allow_tf32,
    )
    for read in older:
        try:
            found.append(read())
        except RuntimeError:
            found.append("unreadable")
    return found


@pytest.mark.filterwarnings("ignore:.*TF32")
@pytest.mark.parametrize("settings", [(), *itertools.combinations_with_replacement(SETTINGS, 2)], ids=str)
def test_full_precision_overrides_any_mix_of_switches_and_restores_it(settings):
    # The outer block keeps the settings from other tests.
    with full_precision():
        try:
            for switch in SWITCHES:
                switch.fp32_precision = "none"
            BACKENDS.cudnn.allow_tf32 = True
            for name in settings:
                SETTINGS[name]()
            before = precisions()
            with full_precision():
                assert precisions() == ["ieee"] * len(SWITCHES) + ["highest", False, False]
            assert precisions() == before
        finally:
            BACKENDS.fp32_precision = "none"


@pytest.mark.triton
def test_a_proof_that_runs_out_of_memory_gives_way_unless_the_reference_does_too(device, lenient, caplog):
    def short_of_memory(*args):
        raise torch.OutOfMemoryError

    operator, x = doubling(None), torch.rand(100, device=device)
    reference, operator.prove, operator.reference = operator.reference, short_of_memory, short_of_memory
    with pytest.raises(torch.OutOfMemoryError):
        operator(x)
    assert not operator._trusted and not caplog.records
    operator.reference = reference
    assert all(torch.equal(operator(x), 2 * x) for _ in range(2))
    assert len(caplog.records) == 1 and "out of memory" in caplog.text


def test_a_single_value_of_any_stride_can_be_proved():
    prove(torch.clone, torch.clone, [torch.ones(4)[:1:2]])
    with pytest.raises(FastPathError, match="errs by"):
        prove(torch.neg, torch.clone, [torch.ones(4)[:1:2]])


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
