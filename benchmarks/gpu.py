"""Runs all that needs a GPU: tests, doctor, kernels, steps and a profile, in under eight minutes.

Each stage is a process with a time limit. Time that a stage leaves passes on to the next.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.arguments import add_names, positive
from benchmarks.report import Entry, Report
from benchmarks.tables import render

_CHECKOUT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    arguments: str
    """For `python`. {json} is the stage's result file, and {scratch} a folder that starts each run empty."""


def _benchmark(name: str, seconds: float, arguments: str) -> Stage:
    return Stage(name, seconds, f"-m benchmarks {arguments} --json {{json}}")


_WORKERS = " -n auto --maxprocesses 10" if importlib.util.find_spec("xdist") else ""
# A test module that needs a package which this machine lacks must not stop the others.
_PYTEST = "-m pytest -v --tb=short --continue-on-collection-errors"
_RACE = "steps --methods law --variants ours,tuned"
_FIRST_STEP = "steps --methods law --variants ours --rounds 1 --cache {scratch}"

DEFAULT_STAGES = (
    Stage("tests", 190, f"{_PYTEST} -m '(gpu or triton) and not exhaustive'{_WORKERS}"),
    Stage("doctor", 40, "-m fastcore_at doctor"),
    _benchmark("kernels", 70, "kernels --sizes cifar,large --contenders ours,eager"),
    # It has no result until all its variants have started, so it gets whatever time the others leave.
    _benchmark("steps", 140, "steps --methods law"),
    _benchmark("profile", 25, "steps --methods law --variants ours --profile"),
)
EXTRA_STAGES = (
    _benchmark("kernel-sizes", 120, "kernels --sizes odd,medium --contenders ours,eager"),
    _benchmark("kernels-compiled", 420, "kernels --sizes cifar,large"),
    _benchmark("more-steps", 420, "steps --methods fgsm-rs,pgd,law-paper"),
    _benchmark("methods", 3600, "steps --methods all --variants ours,bf16,tuned --rounds 7"),
    _benchmark("multi-step", 900, "steps --methods pgd,trades,mart,awp,las-at --variants ours,tuned"),
    _benchmark("evaluation", 600, "evaluation"),
    _benchmark("compat", 400, "compat"),
    _benchmark("options", 240, "steps --methods law,pgd --variants ours,ours-checked,ours-fp8,ours-unfused"),
    _benchmark("wrn", 360, f"{_RACE} --model wrn-34-10"),
    _benchmark("resnet50", 480, f"{_RACE} --model torchvision:resnet50 --image-size 224 --classes 1000"),
    _benchmark("batch-512", 240, f"{_RACE} --batch-size 512"),
    _benchmark("max-autotune", 570, f"{_RACE} --compile-modes default,max-autotune-no-cudagraphs"),
    _benchmark("loaders", 420, "loaders --cases small,large,waiting"),
    _benchmark("cold-start", 150, _FIRST_STEP),
    _benchmark("warm-start", 60, _FIRST_STEP),
)
STAGES = {stage.name: stage for stage in (*DEFAULT_STAGES, *EXTRA_STAGES)}


def _run(command: Sequence[str], log: Path, limit: float) -> str | None:
    """What went wrong, if anything."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        # A session of its own, so that compile workers end with it and free the GPU.
        process = subprocess.Popen(
            command,
            cwd=_CHECKOUT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"exit status {status}" if status else None


def run_stages(stages: Sequence[Stage], out: Path, report: Report, limit: float | None = None) -> None:
    """Leaves NAME.log, and a benchmark's NAME.json, in `out`. `limit` replaces each stage's own."""
    out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for stage in stages:
            results, log = (out.resolve() / f"{stage.name}.{suffix}" for suffix in ("json", "log"))
            results.unlink(missing_ok=True)
            arguments = [part.format(json=results, scratch=scratch) for part in shlex.split(stage.arguments)]
            began, deadline = time.monotonic(), deadline + stage.seconds
            allowed = limit or deadline - began
            print(f"== {stage.name}: up to {allowed:.0f} s", flush=True)
            error = _run([sys.executable, *arguments], log, allowed)
            entry = {"name": stage.name, "seconds": time.monotonic() - began, "limit": allowed}
            report.add(entry | ({"error": error} if error else {}))
            if error or not results.exists():
                print(*log.read_text(errors="replace").splitlines()[-12:], sep="\n", flush=True)


def _print_results(stages: Sequence[Stage], out: Path) -> None:
    """The step tables come last, since they matter most and a terminal keeps the end."""
    paths = (out / f"{stage.name}.json" for stage in stages)
    reports = [json.loads(path.read_text()) for path in paths if path.exists()]
    for report in sorted(reports, key=lambda r: (r["benchmark"] == "steps", "--profile" not in r["command"])):
        print(f"\n{render(report)}")
    print()


def main(argv: list[str]) -> Entry:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the JSON and logs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="the summary (default: OUT/gpu.json)")
    add_names(parser, "--stages", STAGES, ",".join(stage.name for stage in DEFAULT_STAGES))
    parser.add_argument(
        "--limit", type=positive, metavar="SECONDS", help="for each stage, in place of its own"
    )
    options = parser.parse_args(argv)
    names = options.stages
    if "warm-start" in names and "cold-start" not in names[: names.index("warm-start")]:
        parser.error("warm-start needs cold-start before it, to fill its cache")
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device. The kernels and steps benchmarks also run on the CPU.")
    stages = [STAGES[name] for name in names]
    report = Report("gpu", argv, torch.device("cuda", 0), options.json or options.out / "gpu.json")
    # As on Ctrl-C. A stage has a session of its own, and would otherwise keep the GPU.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_stages(stages, options.out, report, options.limit)
    finally:
        signal.signal(signal.SIGTERM, before)
    _print_results(stages, options.out)
    return report.finish()
