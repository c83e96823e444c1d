import importlib
import json
import os
import shlex

import pytest
import torch

from benchmarks import gpu
from benchmarks.__main__ import main
from benchmarks.gpu import Stage
from benchmarks.report import Report


def test_stages_go_on_after_a_failure_and_a_timeout(tmp_path, monkeypatch, capsys):
    partial = Report("steps", [], torch.device("cpu"), tmp_path / "partial.json")
    copy_then_hang = "import shutil, sys, time; shutil.copy(*sys.argv[1:]); time.sleep(60)"
    stages = [
        Stage("hangs", 2, f"-c '{copy_then_hang}' {shlex.quote(str(tmp_path / 'partial.json'))} {{json}}"),
        Stage("fails", 30, "-c '1 / 0'"),
        Stage("passes", 30, "-c 'print(6 * 7)'"),
    ]
    monkeypatch.setattr(gpu, "STAGES", {stage.name: stage for stage in stages})
    monkeypatch.setattr(
        gpu, "Report", lambda name, argv, _, path: Report(name, argv, torch.device("cpu"), path)
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    out = tmp_path / "out"
    out.mkdir()
    (out / "fails.json").write_text("from an earlier run")

    assert main(["gpu", "--stages", "hangs,fails,passes", "--out", str(out)]) == 1

    results = json.loads((out / "gpu.json").read_text())["results"]
    assert [stage.get("error") for stage in results] == ["timed out", "exit status 1", None]
    assert json.loads((out / "hangs.json").read_text()) == partial.data
    assert not (out / "fails.json").exists()
    assert (out / "passes.log").read_text() == "42\n"
    printed = capsys.readouterr().out
    assert "ZeroDivisionError" in printed and "cut short" in printed


def test_a_stage_ends_with_the_command(tmp_path, monkeypatch):
    script = "import os, time; print(os.getpid()); os.kill(os.getppid(), 15); time.sleep(60)"
    monkeypatch.setattr(gpu, "STAGES", {"stopped": Stage("stopped", 60, f"-c '{script}'")})
    monkeypatch.setattr(gpu, "Report", lambda *args: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(KeyboardInterrupt):
        gpu.main(["--stages", "stopped", "--out", str(tmp_path)])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "stopped.log").read_text()), 0)


def test_no_gpu_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA device"):
        main(["gpu", "--out", str(tmp_path)])


def test_default_stages_fit_in_eight_minutes():
    assert sum(stage.seconds for stage in gpu.DEFAULT_STAGES) <= 8 * 60 - 15


@pytest.mark.parametrize(
    "stage", [s for s in gpu.STAGES.values() if "benchmarks" in s.arguments], ids=lambda s: s.name
)
def test_stage_is_a_valid_command(stage):
    command, *arguments = shlex.split(stage.arguments)[2:]
    options = importlib.import_module(f"benchmarks.{command}").make_parser().parse_args(arguments)
    assert options.json.name == "{json}"
