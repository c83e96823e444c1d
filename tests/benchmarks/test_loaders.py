import json

import pytest

from benchmarks import loaders
from benchmarks.__main__ import main
from benchmarks.targets import loader_targets, scaling_targets, waiting_targets

TINY = "--device cpu --rounds 1 --burst 0 --workers 1 --batch-size 4 --small-count 18 --large-count 12"


def results_of(line, tmp_path):
    assert main(["loaders", *f"{TINY} {line}".split(), "--json", str(tmp_path / "out.json")]) == 0
    return json.loads((tmp_path / "out.json").read_text())["results"]


def test_fed_steps_are_timed_beside_unfed_ones(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(loaders, "LIBRARIES", {})
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    race, training = results_of("--cases small,waiting --model resnet8", tmp_path)
    assert [entry["name"] for entry in race["contenders"]] == ["DataLoader", "resident", "torch"]
    assert [entry["name"] for entry in training["feeds"] if "waiting" in entry] == [
        "one batch",
        "resident",
        "torch",
    ]
    assert "resident over DataLoader at least 10" in capsys.readouterr().out


@pytest.mark.extras
def test_real_ffcv_and_dali_join_the_race(tmp_path):
    (race,) = results_of("--cases large", tmp_path)
    timed = [entry["name"] for entry in race["contenders"] if "images_per_s" in entry]
    assert timed == ["DataLoader", "torch", "dali", "ffcv", "stock ffcv"]


@pytest.mark.exhaustive
def test_scaling_is_measured_at_two_sizes(tmp_path):
    (result,) = results_of("--cases scaling --scaling-count 5000", tmp_path)
    assert [run["images"] for run in result["runs"] if "peak_mb" in run] == [1000, 1000, 5000, 5000]


def test_targets_are_missed_when_they_should_be():
    def met(targets):
        return [target["met"] for target in targets]

    rates = {"resident": 30, "DataLoader": 2, "stock ffcv": 20}
    contenders = [{"name": name, "images_per_s": {"q50": rate}} for name, rate in rates.items()]
    assert met(loader_targets({"name": "small", "contenders": contenders})) == [True, False]
    feeds = [{"name": "any", "waiting": share} for share in (0, 0.02, 0.04)]
    assert met(waiting_targets({"feeds": feeds})) == [True, False]
    runs = [
        {"name": name, "images": images, "user_seconds": images**power, "peak_mb": 9}
        for name, power in (("pack", 1), ("stream", 2))
        for images in (10, 50)
    ]
    assert met(scaling_targets(runs)) == [True, True, False, True]
