import json
from collections import Counter

import pytest
import torch

from benchmarks import footprint, steps, variants
from benchmarks.__main__ import main
from benchmarks.extent import STEADY_EPOCH
from benchmarks.timing import interleave
from fastcore_at.methods import METHODS
from tests.support import tiny

SMALL = "--model resnet8 --batch-size 4 --image-size 8 --rounds 2 --burst 0"


@pytest.fixture
def race(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "matmul_peak", lambda *_: 2.0)
    monkeypatch.setattr(footprint, "place_caches", lambda _: None)

    def run(options, device="cpu"):
        path = tmp_path / "steps.json"
        status = main(["steps", *f"{SMALL} {options} --device {device}".split(), "--json", str(path)])
        assert str(tmp_path) not in path.read_text()
        return status, json.loads(path.read_text())

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_race_is_reported_in_full(race, device, tmp_path, capsys):
    status, report = race("--methods law --variants ours-unfused,plain,bf16 --profile", device)
    (result,) = report["results"]
    ours, *baselines = result["variants"]
    best = min(baselines, key=lambda entry: entry["ms"]["q50"])
    assert (status, report["complete"], result["best_baseline"]) == (0, True, best["name"])
    assert ours["speed_up"] == pytest.approx(best["ms"]["q50"] / ours["ms"]["q50"])
    assert ours["share_of_peak"] == pytest.approx(result["tflop"] * 1e3 / ours["ms"]["q50"] / 2)
    assert all(entry["peak_mb"] > 0 for entry in result["variants"])
    assert report["versions"]["torch"] == torch.__version__
    assert result["profile"]["kernels"][0]["kernel"][:40] in capsys.readouterr().out
    assert main(["tables", str(tmp_path / "steps.json")]) == 0
    assert "| law | ours-unfused | " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("take_step", "error"),
    [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda *_: torch.tensor(torch.nan), "not finite")],
)
def test_a_failed_variant_does_not_stop_the_rest(race, take_step, error, monkeypatch, capsys):
    monkeypatch.setattr(variants, "_ours", lambda *_: take_step)
    status, report = race("--methods fgsm-rs --variants ours,plain")
    ours, plain = report["results"][0]["variants"]
    assert status == 1
    assert error in ours["error"] and "ms" not in ours
    assert plain["speed_up"] == 1
    assert "Failed: fgsm-rs ours: " in capsys.readouterr().out


@pytest.mark.parametrize(
    "options", ["--methods lwa", "--model resnet9", "--batch-size 0", "--variants plain --profile"]
)
def test_bad_options_are_refused(race, options, capsys):
    with pytest.raises(SystemExit, match="2"):
        race(options)
    assert "error:" in capsys.readouterr().err


def test_rounds_take_turns_and_drop_a_failure():
    order, lives = [], [None] * 2
    actions = {"a": lambda: order.append("a"), "b": lambda: order.append("b"), "c": lives.pop}
    entries = {name: {} for name in actions}
    samples = interleave(actions, entries, torch.device("cpu"), rounds=3, burst=0)
    # The first round calls each once more, to size its burst.
    assert "".join(order) == "aabb" + "ba" + "ab"
    assert {name: len(times) for name, times in samples.items()} == {"a": 3, "b": 3}
    assert entries["c"]["error"].startswith("IndexError")


def test_a_burst_is_whole_periods():
    calls = []
    interleave({"a": lambda: calls.append(1)}, {"a": {}}, torch.device("cpu"), 3, burst=1e-4, period=20)
    assert len(calls) > 60 and len(calls) % 20 == 1


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("atta", {"main": 20}),
        ("pgi", {"main": 20}),
        ("gat", {"main": 10, "guided": 10}),
        ("liet", {"refresh": 1, "main": 19}),
        ("advhp", {"strategy": 1, "main": 19}),
    ],
)
def test_our_side_races_in_a_steady_epoch(method, expected, monkeypatch):
    programs, loss = Counter(), METHODS[method].loss

    def noting(self, network, batch):
        programs[batch.program] += 1
        assert batch.clock.epoch == STEADY_EPOCH
        return loss(self, network, batch)

    monkeypatch.setattr(METHODS[method], "loss", noting)
    (ours,), (x, y) = variants.choose_variants(["ours-unfused"], [], torch.device("cpu")), tiny.batch()
    step = ours.build(method, tiny.tiny_resnet(), x, len(x))
    for _ in range(20):
        step(x, y, torch.arange(len(x)))
    assert programs == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_method_races(race, device):
    status, report = race("--methods all --variants ours,plain,bf16", device)
    assert status == 0
    assert [result["name"] for result in report["results"]] == list(METHODS)


def test_caches_are_warm_only_if_nothing_was_added(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    footprint.place_caches(tmp_path)
    monkeypatch.setattr("triton.knobs.cache", type("Knobs", (), {"dir": str(tmp_path / "triton")}))
    assert footprint.cache_state(footprint.cache_entries()) == "cold"
    (footprint.tuning_cache() / "first").mkdir(parents=True)
    before = footprint.cache_entries()
    assert footprint.cache_state(before) == "warm"
    (tmp_path / "triton" / "second").mkdir(parents=True)
    assert footprint.cache_state(before) == "partly warm"
