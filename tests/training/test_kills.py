"""SIGKILL at fifty seeded moments of real runs: each resumes to the bits of an unbroken one."""

import json
import random
import signal
from pathlib import Path

import pytest

from fastcore_at.loaders import pack
from fastcore_at.training import Run
from tests.support import accidents
from tests.support.children import command, succeeds
from tests.support.runs import assert_same_run, assert_tidy
from tests.support.tiny import stripes

TRAIN = "train --data set.beton --model tests.support.tiny:with_dropout --epochs 3 --batch-size 8 --lr 0.3 "
TRAIN += "--precision fp32 --set val_samples=4 --set hold_out=4"
# LAW has an average and a gate; PGI stores rows for each sample. The second also saves after every step.
RUNS = {
    "law": f"{TRAIN} --method law --set ema_decay=0.5 --set validations=3",
    "pgi": f"{TRAIN} --method pgi --set save_every=0 --set validations=1 --set watch_samples=0",
}
KILLS = {"start-up": 2, "steps": 4, "validation": 3, "files": 6, "final save": 1, "final files": 4}
# These die inside a write, of their first or second version.
TORN = ("config.toml", "metrics.jsonl", "best", "last", "resume")


def fatal_moments(counts, choices):
    for stage, times in KILLS.items():
        for number in choices.sample(range(1, counts[stage] + 1), times):
            yield accidents.counts_moments((stage, number))
    for name in TORN:
        version = {"config.toml": 0, "best": 0, "metrics.jsonl": 1}.get(name, choices.randrange(3))
        yield accidents.at_write(name, version, accidents.killed_after(choices.randrange(1, 300)))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2))])
@pytest.mark.parametrize("method", RUNS)
def test_a_run_killed_at_any_moment_resumes_to_the_same_bits(method, seed, workdir):
    pack(stripes(20), Path("set.beton"))
    regular = accidents.saves_every_epoch()
    succeeds(f"{RUNS[method]} --out unbroken", regular, accidents.counts_moments(None, "counts.json"))
    counts = json.loads(Path("counts.json").read_text())
    moments, torn = list(fatal_moments(counts, random.Random(f"{method} {seed}"))), 0
    assert len(moments) == 25
    for number, moment in enumerate(moments):
        line, run = f"{RUNS[method]} --out {number}", Run(Path(str(number)))
        assert command(line, regular, moment).code == -signal.SIGKILL, moment
        torn += any(run.path.glob(".*.partial"))
        if run.metrics_path.exists() and len(run.history) == 3:
            assert run.last == Run(Path("unbroken")).last, "a report would take the run for finished"
        succeeds(line)
        assert_same_run(run, Run(Path("unbroken")))
        assert_tidy(run)
    assert torn >= len(TORN)
