"""The launches of real steps, compiled for real GPUs."""

import dataclasses
import re
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.ledger import count_step
from fastcore_at.kernels.launch import Launch
from fastcore_at.kernels.network import gemm, tiling
from fastcore_at.kernels.network.tiling import Product
from fastcore_at.kernels.network.tuner import preferring
from fastcore_at.methods import create_method
from tests.support.builds import ARCHITECTURES, build, check_build, check_wgmma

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
