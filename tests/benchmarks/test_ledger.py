import functools
import json

import pytest
import torch

from benchmarks import ledger
from fastcore_at.kernels.network.normalize import normalize
from fastcore_at.methods import METHODS, Las, create_method

SORTED = ["cat", *(name for name, method in METHODS.items() if issubclass(method, Las))]


@pytest.fixture(scope="module")
def counts():
    results = ledger.main(["--methods", "law,pgd,pgd-eval"])["results"][0]
    return json.loads(json.dumps(results))["methods"]


@pytest.mark.parametrize(
    ("name", "launches", "gb"), [("law", 300, 6.3), ("pgd-eval", 650, 12), ("pgd", 1400, 21)]
)
def test_resnet18_keeps_to_its_budget(counts, name, launches, gb):
    ours, stock = counts[name]["ours"], counts[name]["stock"]
    assert ours["launches"] <= launches and ours["gb"] <= gb
    assert ours["tflop"] == pytest.approx(stock["tflop"], rel=0.01)


@pytest.mark.parametrize(
    ("name", "launches", "tflop", "gb"), [("law", 599, 1.14, 8.6), ("pgd", 1878, 3.27, 31.1)]
)
def test_the_stock_count_is_near_that_of_an_operator_trace(counts, name, launches, tflop, gb):
    stock = counts[name]["stock"]
    assert stock["launches"] == pytest.approx(launches, rel=0.15)
    assert (stock["tflop"], stock["gb"]) == pytest.approx((tflop, gb), rel=0.05)


def test_attack_passes_compute_no_weight_gradient(counts):
    assert counts["pgd"]["kernels"]["aten.convolution_backward"]["launches"] == 20


@functools.cache
def forward_flops(method, batch_size):
    return ledger.count_step(method, "resnet8", batch_size, 8, fuse=False).by_name["aten.convolution"].flops


def forward_passes(method, batch_size):
    return forward_flops(method, batch_size) / forward_flops(create_method("standard"), batch_size)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in SORTED])
def test_every_method_is_counted_at_its_passes(name):
    method = create_method(name)
    forwards = forward_passes(method, 4)
    # A generator and a double backward make forward convolutions of their own.
    assert forwards > method.passes()[0] if name in ("sdi", "grad-align") else forwards == method.passes()[0]


@pytest.mark.parametrize("name", SORTED)
def test_a_sorted_attack_is_counted_near_its_mean_passes(name):
    options = {"cat": {"first_lesson": 7}, "las-uniform": {}}.get(name, {"policy": "uniform"})
    method = create_method(name, **options)
    assert forward_passes(method, 128) == pytest.approx(method.passes()[0], abs=0.6)


def test_las_attacks_at_little_more_than_its_mean_step_count():
    (target,) = ledger.main(["--methods", "las-at"])["results"][0]["targets"]
    assert target["met"] and 1 <= target["value"] <= 1.15


def test_a_masked_loop_would_miss_that_target(monkeypatch):
    monkeypatch.setattr("fastcore_at.engine.loops.prefix_sizes", lambda size: [size])
    assert ledger.sorted_attack_excess("resnet8", 128, 8, batches=1) == pytest.approx(14 / 8.5, rel=0.1)


def test_the_usual_program_is_not_a_reset_or_an_occasional_one():
    programs = {name: ledger.usual_program(create_method(name)) for name in METHODS}
    unusual = {name for name, program in programs.items() if program != "main"}
    # Two alternate, and two take a strategy step at every batch.
    assert unusual == {"gat", "nuat", "las-trades", "las-awp"}


def test_a_launch_costs_its_inputs_and_outputs_and_a_view_nothing():
    a, x = torch.empty(8, 8, device="meta"), torch.empty(2, 4, 4, 8, dtype=torch.bfloat16, device="meta")
    counted = ledger.rehearse(
        lambda: (a.T @ a, a + a[:1].expand(8, 8), normalize(x, None, x, None, "relu", True, x.dtype))
    )
    assert counted.by_name == {
        "aten.mm": ledger.Count(1, 2 * 8**3, 3 * 256),
        "aten.add": ledger.Count(1, 0, 2 * 256 + 32),
        "normalize_kernel": ledger.Count(1, 0, 3 * 512 + 32),
    }


def test_an_unknown_method_is_named(capsys):
    with pytest.raises(SystemExit):
        ledger.main(["--methods", "lawn"])
    assert "unknown name 'lawn'" in capsys.readouterr().err
