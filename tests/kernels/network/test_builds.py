"""The launches of real steps, compiled for real GPUs."""

import dataclasses
import re
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.ledger import count_step
from fastcore_at.kernels.launch import Launch, recording
from fastcore_at.kernels.network import gemm, tiling
from fastcore_at.kernels.network.convolution import convolve
from fastcore_at.kernels.network.head import classify
from fastcore_at.kernels.network.images import pack_images
from fastcore_at.kernels.network.normalize import normalize
from fastcore_at.kernels.network.tiling import Product
from fastcore_at.kernels.network.tuner import preferring
from fastcore_at.kernels.network.weights import prepare_weights
from fastcore_at.kernels.rehearsal import Rehearsal
from fastcore_at.methods import create_method
from tests.kernels.network.test_properties import layer_calls
from tests.support.builds import (
    ARCHITECTURES,
    SMALL_ARCHITECTURES,
    build,
    check_build,
    check_fit,
    check_wgmma,
)

LAW, PGD_EVAL = create_method("law"), create_method("pgd", attack_mode="eval", steps=1)


def check_step(architecture, method, *setting, **options):
    with mock.patch.object(tiling, "generation", return_value=architecture // 10):
        launches = count_step(method, *setting, **options).triton_launches
    ours = [launch for launch in launches if ".network." in launch.kernel.fn.__module__]
    for launch in ours:
        built = check_build(launch, architecture)
        if architecture == 90 and launch.kernel in (gemm.forward_kernel, gemm.backward_kernel):
            check_wgmma(built)
    return {launch.kernel.__name__ for launch in ours}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_resnet18_builds_without_spills(architecture):
    kernels = check_step(architecture, LAW) | check_step(architecture, PGD_EVAL)
    with preferring("cudnn"):
        kernels |= check_step(architecture, LAW) | check_step(architecture, PGD_EVAL)
    assert len(kernels) == 12


def test_pointer_and_fp8_convolutions_use_wgmma():
    with preferring("pointers"):
        assert "backward_kernel" in check_step(90, LAW)
    assert "backward_kernel" in check_step(90, PGD_EVAL, fp8=True)


def test_descriptor_convolutions_divide_only_scalars():
    for launch in count_step(LAW).triton_launches:
        if launch.options.get("DESCRIPTORS"):
            assert len(re.findall(r"\b(?:div|rem)\.[su]32", build(launch, 90).ptx)) <= 12


@pytest.mark.parametrize("blocks", [1, 3, 5, 7, 2047, gemm.DEEPEST // 32])
def test_the_main_loops_quotients_are_exact(blocks):
    one, point = gemm._ONE.value, gemm._POINT.value
    steps = torch.arange(9 * blocks, dtype=torch.int32)
    assert torch.equal((steps * triton.cdiv(one, blocks)) >> point, steps // blocks)


@pytest.mark.parametrize("seed", [2, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(3, 16))])
def test_small_layers_build(seed):
    """A launch turns an integer of 1 into a constant, which the interpreter does not."""
    with recording() as launches, Rehearsal():
        for operator, *args in layer_calls(seed, "meta"):
            operator(*args)
    assert len(launches) >= 12
    for launch in launches:
        check_fit(launch, 90)


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


TO_BF16 = ("", False, torch.bfloat16)
# An operator, its arguments at a size, the last size that it takes, and the first that would overflow.
LIMITS = {
    "activations": (normalize, lambda n: (meta(n, 128, 128, 64), None, None, None, *TO_BF16), 2032, 2048),
    "results": (
        convolve,
        lambda n: (meta(n, 128, 128, 8), meta(64, 3, 3, 8), None, [1] * 7, None, None, *TO_BF16),
        2032,
        2048,
    ),
    "logits": (
        classify,
        lambda n: (meta(n, 1, 1, 8), meta(128, 8), None, torch.float32),
        2**24 - 2**17,
        2**24,
    ),
    "weights": (
        prepare_weights,
        lambda n: ([meta(n, 1, 1, 2**20)], [], [2**20], torch.bfloat16, False),
        2032,
        2048,
    ),
    "grid": (pack_images, lambda n: ([meta(1, n, 1, 1)], n, torch.bfloat16), 8 * 65_535, 8 * 65_536),
}


@pytest.mark.parametrize("name", LIMITS)
def test_what_would_overflow_goes_to_the_reference(name):
    operator, arguments, largest, too_large = LIMITS[name]
    with recording() as launches, Rehearsal():
        operator(*arguments(too_large))
        assert not launches
        operator(*arguments(largest))
    (launch,) = launches
    check_fit(launch, 90)


@triton.jit
def _through_registers(a, b, out, depth):
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(depth):
        total = tl.dot(tl.abs(tl.load(a + step * 4096 + square)), tl.load(b + step * 4096 + square), total)
    tl.store(out + square, total)


def test_the_check_refuses_an_operand_in_registers():
    a = torch.empty(4096, dtype=torch.bfloat16, device="meta")
    with pytest.raises(AssertionError, match="registers"):
        check_wgmma(build(Launch(_through_registers, (1,), (a, a, a.float(), 7), {}), 90))


def test_the_check_refuses_a_spill():
    launches = count_step(LAW).triton_launches
    launch = next(launch for launch in launches if launch.kernel is gemm.backward_kernel)
    with pytest.raises(AssertionError, match="spills"):
        check_build(dataclasses.replace(launch, options={**launch.options, "maxnreg": 96}), 90)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize(
    "setting",
    [
        ("resnet18", 128, 32),
        ("resnet8", 128, 32),
        ("preactresnet18", 128, 64),
        ("wrn-34-10", 128, 32),
        ("torchvision:resnet50", 128, 224),
        ("timm:efficientnet_b0", 32, 224),
    ],
    ids=lambda setting: setting[0],
)
def test_every_candidate_builds(monkeypatch, architecture, rank, setting):
    tilings = Product.tilings
    monkeypatch.setattr(Product, "tilings", lambda product: tilings(product)[rank:])
    assert check_step(architecture, LAW, *setting)
    assert check_step(architecture, PGD_EVAL, *setting)
    if architecture >= 90 and setting[0] in ("resnet18", "wrn-34-10"):
        assert check_step(architecture, PGD_EVAL, *setting, fp8=True)
        assert check_step(architecture, create_method("fgsm-rs"), *setting, fp8=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", SMALL_ARCHITECTURES)
@pytest.mark.parametrize("rank", range(3))
def test_every_candidate_fits_a_desktop_gpus_shared_memory(monkeypatch, architecture, rank):
    tilings = Product.tilings
    monkeypatch.setattr(Product, "tilings", lambda product: tilings(product)[rank:])
    monkeypatch.setattr(tiling, "generation", lambda device: architecture // 10)
    for ledger in (count_step(LAW), count_step(PGD_EVAL, fp8=architecture >= 89)):
        for launch in ledger.triton_launches:
            check_fit(launch, architecture)
