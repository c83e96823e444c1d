import itertools
import json

import pytest
import torch

from benchmarks import kernels as benchmark
from benchmarks.__main__ import main
from benchmarks.kernel_cases import CASES
from benchmarks.stock.methods.base import EPS
from fastcore_at import kernels

CPU = torch.device("cpu")
STARTS = [name for name in CASES if name.endswith("_init")]
AUGMENTATIONS = ("gather_batch", "auto_augment")


def test_every_public_kernel_has_a_case():
    assert {name.partition("-")[0] for name in CASES} == set(kernels.__all__) - {"make_key"}


@pytest.mark.parametrize("name", [name for name in CASES if name not in (*STARTS, *AUGMENTATIONS)])
def test_stock_version_gives_our_result(name):
    case, found = CASES[name]((5, 3, 9, 7), CPU), []
    for function in (case.ours, case.stock):
        torch.manual_seed(0)
        inputs = case.draw()
        found.append((case.call(function, inputs), inputs))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", STARTS)
def test_stock_start_has_our_distribution(name):
    case, shares = CASES[name]((64, 3, 16, 16), CPU), torch.tensor([0.05, 0.3, 0.7, 0.95])
    x, scale = case.draw()
    ours, theirs = ((function(x, scale) - x).quantile(shares) for function in (case.ours, case.stock))
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0.05 * EPS)


def test_stock_gather_crops_flips_and_cuts_as_ours_does():
    case, image = CASES["gather_batch"]((1, 3, 4, 3), CPU), torch.arange(1, 37, dtype=torch.uint8)
    images, index = image.view(1, 4, 3, 3), torch.zeros(6000, dtype=torch.int64)
    ours, theirs = (function(images, index, 1, 2) for function in (case.ours, case.stock))
    assert theirs.stride() == ours.stride()
    # Few enough outcomes that both draw them all.
    assert torch.equal(*((batch * 255).round().unique(dim=0) for batch in (ours, theirs)))


def test_stock_auto_augment_draws_for_each_image_and_is_as_strong_as_ours():
    case = CASES["auto_augment"]((1, 3, 16, 16), CPU)
    x = (case.draw()[0] * 0.5).expand(600, -1, -1, -1)
    ours, theirs = (function(x) for function in (case.ours, case.stock))
    assert len(theirs.unique(dim=0)) > 25
    torch.testing.assert_close((theirs - x).abs().mean(), (ours - x).abs().mean(), rtol=0.2, atol=0)


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setitem(benchmark.SIZES, "cifar", (4, 3, 8, 8))
    monkeypatch.setattr(benchmark, "_input_sets", lambda *_: 2)
    monkeypatch.setattr(benchmark, "copy_bandwidth", lambda _: 10.0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_command_times_each_kernel(device, tiny, tmp_path, capsys):
    names = list(CASES) if device == "cpu" else ["lipschitz_ratio-paper"]
    options = f"--sizes cifar --contenders ours,eager --rounds 3 --burst 0 --kernels {','.join(names)}"
    assert main(["kernels", *options.split(), "--device", device, "--json", str(tmp_path / "k.json")]) == 0
    results, printed = json.loads((tmp_path / "k.json").read_text())["results"], capsys.readouterr().out
    assert [result["name"] for result in results] == names
    for result, position in itertools.product(results, range(2)):
        entry = result["contenders"][position]
        clock = entry["device_us" if device == "cuda" else "call_us"]
        assert entry["gb_per_s"] == pytest.approx(result["bytes"] / clock["q50"] / 1e3)
        assert entry["share_of_copy"] == pytest.approx(entry["gb_per_s"] / 10)
        assert bool(result["targets"]) == (device == "cuda")
        assert result["name"] in printed
