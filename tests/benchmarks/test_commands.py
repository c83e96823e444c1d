import json

import pytest

from benchmarks import commands
from benchmarks.__main__ import main

TINY = commands.Size(96, (8, 8, 1), 3, "resnet8")


def timed(tmp_path, monkeypatch):
    monkeypatch.setitem(commands.SIZES, "small", TINY)
    status = main(f"commands --device cpu --sizes small --rounds 1 --json {tmp_path}/out.json".split())
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    return status, {entry["name"]: entry for entry in result["commands"]}, result["targets"]


def test_a_command_that_fails_gets_no_time(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "CASES", commands.QUICK | {"broken": "-m fastcore_at trian"})
    status, entries, targets = timed(tmp_path, monkeypatch)
    assert (
        status == 1 and "No such command" in entries["broken"]["error"] and "seconds" not in entries["broken"]
    )
    assert [target["value"] for target in targets] == [
        entries[name]["seconds"]["q50"] for name in commands.QUICK
    ]


@pytest.mark.exhaustive
def test_every_case_runs(tmp_path, monkeypatch):
    status, entries, _ = timed(tmp_path, monkeypatch)
    assert status == 0 and [name for name in entries if "seconds" in entries[name]] == list(commands.CASES)
