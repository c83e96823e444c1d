import json

import pytest
import torch

from benchmarks import ledger
from fastcore_at.kernels.network.normalize import normalize
from fastcore_at.methods import METHODS, create_method


@pytest.fixture(scope="module")
def counts():
    results = ledger.main(["--methods", "law,pgd,pgd-eval"])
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


@pytest.mark.parametrize("name", METHODS)
def test_every_method_is_counted_at_its_passes(name):
    method = create_method(name)
    counted = ledger.count_step(method, "resnet8", 4, 8, fuse=False).by_name
    one_pass = ledger.count_step(create_method("free", replays=1), "resnet8", 4, 8, fuse=False).by_name
    forwards = counted["aten.convolution"].flops / one_pass["aten.convolution"].flops
    # A generator and a double backward make forward convolutions of their own.
    assert forwards > method.passes()[0] if name in ("sdi", "grad-align") else forwards == method.passes()[0]


def test_the_usual_program_is_not_a_reset_or_an_occasional_one():
    programs = {name: ledger.usual_program(create_method(name)) for name in METHODS}
    assert {name for name, program in programs.items() if program != "main"} == {"gat", "nuat"}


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
