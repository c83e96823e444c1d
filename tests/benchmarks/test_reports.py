import json

import pytest

from benchmarks.__main__ import main
from benchmarks.report import without_folders
from benchmarks.targets import add_targets_between_methods, kernel_targets, step_targets


def outcomes(targets):
    return {target["target"]: target["met"] for target in targets}


def race(**tuned):
    ours = {"ms": {"q50": 4.0}, "speed_up": 1.75, "peak_mb": 400, "first_step_s": 12, "caches": "warm"}
    variants = [{"name": "ours", **ours}, {"name": "bf16", "ms": {"q50": 9.0}}, {"name": "tuned", **tuned}]
    return {"name": "law", "best_baseline": "tuned", "variants": variants}


def test_step_targets_depend_on_the_setting():
    assert outcomes(step_targets(race(peak_mb=500), "resnet18", 128, 32, on_gpu=True)) == {
        "speed-up over the best baseline at least 2": False,
        "peak memory over the best baseline's at most 1": True,
        "speed-up over bf16 at least 1": True,
        "seconds to a first step (warm) at most 10": False,
    }
    wide = outcomes(step_targets(race(peak_mb=300), "wrn-34-10", 128, 32, on_gpu=True))
    assert wide["speed-up over the best baseline at least 1.5"]
    assert not wide["peak memory over the best baseline's at most 1"]


@pytest.mark.parametrize(
    ("method", "goal", "met"),
    [("sdi", "2", False), ("trades", "2", False), ("grad-align", "1.2", True), ("las-at", "3", False)],
)
def test_every_method_has_a_gpu_target(method, goal, met):
    found = outcomes(step_targets(race() | {"name": method}, "resnet18", 128, 32, on_gpu=True))
    assert found[f"speed-up over the best baseline at least {goal}"] == met


@pytest.mark.parametrize(
    ("pgd", "on_gpu", "met"),
    [
        ({"ms": {"q50": 3.3}}, True, [True]),
        ({"ms": {"q50": 3.1}}, True, [False]),
        ({"ms": {"q50": 3.3}}, False, []),
        ({"error": "out of memory"}, True, []),
    ],
)
def test_las_is_held_to_our_own_pgd_when_both_ran(pgd, on_gpu, met):
    las = race() | {"name": "las-at", "targets": []}
    variants = [{"name": "tuned", "ms": {"q50": 99}}, {"name": "ours", **pgd}]
    add_targets_between_methods([las, {"name": "pgd", "variants": variants}], "resnet18", 128, 32, on_gpu)
    assert [target["met"] for target in las["targets"]] == met


@pytest.mark.parametrize(("plain_ms", "met"), [(3.9, False), (4.1, True)])
def test_the_cpu_target_is_the_plain_baseline(plain_ms, met):
    result = race(name="plain", ms={"q50": plain_ms})
    found = outcomes(step_targets(result, "resnet8", 32, 32, on_gpu=False))
    assert found == {"speed-up over plain at least 1": met}


@pytest.mark.parametrize("on_gpu", [False, True])
def test_no_win_is_claimed_when_the_tuned_baseline_failed(on_gpu):
    found = outcomes(step_targets(race(error="no compiler"), "resnet18", 128, 32, on_gpu))
    assert not any("best baseline" in name for name in found)


def test_kernel_targets_depend_on_the_size():
    contenders = [
        {"name": "ours", "device_us": {"q50": 3}, "call_us": {"q50": 40}, "share_of_copy": 0.79},
        {"name": "eager", "device_us": {"q50": 12}, "call_us": {"q50": 50}},
    ]
    met = {
        size: list(outcomes(kernel_targets({"size": size, "contenders": contenders})).values())
        for size in ("cifar", "odd", "large")
    }
    assert met == {"cifar": [True, False], "odd": [], "large": [False]}


def test_absolute_paths_lose_their_folders():
    record = {"error": ['File "/home/me/x.py" at eps 8/255, a / b', "--json=/tmp/a/b.json --out runs/a"]}
    assert without_folders(record) == {
        "error": ['File "x.py" at eps 8/255, a / b', "--json=b.json --out runs/a"]
    }


def test_ledger_reaches_json_and_markdown(tmp_path, capsys):
    path = tmp_path / "ledger.json"
    assert main(["ledger", "--model", "resnet8", "--methods", "fgsm-rs", "--json", str(path)]) == 0
    launches = json.loads(path.read_text())["results"][0]["methods"]["fgsm-rs"]["stock"]["launches"]
    assert main(["tables", str(path)]) == 0
    assert f"| fgsm-rs | stock | {launches} |" in capsys.readouterr().out


@pytest.mark.parametrize("text", [None, "", "[]", '{"benchmark": "other"}'])
def test_tables_refuses_other_files(text, tmp_path, capsys):
    if text is not None:
        (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["tables", str(tmp_path / "other.json")])
    assert "other.json" in capsys.readouterr().err
