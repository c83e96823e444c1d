"""Starts two gloo ranks on the loopback once, for all of `checks.py`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.distributed.checks import CHECKS, train

ROOT = Path(__file__).parents[2]


def run_ranks(folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": "0"}
    command, ranks = [sys.executable, "-m", "tests.distributed.checks", *CHECKS], []
    try:
        for rank in range(2):
            with (folder / f"errors-{rank}").open("w") as errors:
                own = environment | {"RANK": str(rank)}
                ranks.append(subprocess.Popen(command, cwd=folder, env=own, stderr=errors))
        return [rank.wait(timeout=400) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_every_check_passes_on_both_ranks_and_then_a_dead_rank_ends_in_a_message(tmp_path):
    folder, codes = tmp_path, run_ranks(tmp_path)
    errors = [(folder / f"errors-{rank}").read_text() for rank in range(2)]
    for rank in range(2):
        outcomes = json.loads((folder / f"outcomes-{rank}.json").read_text())
        failures = [f"{name}, on rank {rank}: {trace}" for name, trace in outcomes.items() if trace]
        assert not failures, "\n".join(failures)
        assert list(outcomes) == list(CHECKS), errors[rank]
    assert codes == [1, 9]
    assert errors[0].splitlines()[-1].startswith("error: Another rank has died")
    assert "Traceback" not in errors[0]
    # What two ranks saved, one process takes up.
    assert [row["step"] for row in train("free", folder / "free-stopped").history] == [6, 12]
