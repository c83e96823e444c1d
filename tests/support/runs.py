"""Compares run folders."""

from fastcore_at.models.checkpoint import read_tensors
from tests.support.tiny import assert_same_state


def assert_same_run(first, second):
    for name in ("best", "last"):
        assert first.tensors_path(name).read_bytes() == second.tensors_path(name).read_bytes()
    assert_same_state(*(read_tensors(run.tensors_path("resume"))[0] for run in (first, second)))
    untimed = [
        [{k: v for k, v in row.items() if "seconds" not in k and k != "peak_memory"} for row in run.history]
        for run in (first, second)
    ]
    assert untimed[0] == untimed[1]


def assert_tidy(run):
    assert {path.name for path in run.path.iterdir()} - {".lock"} == {path.name for path in run.files}
