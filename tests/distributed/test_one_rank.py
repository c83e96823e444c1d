"""What needs no second process: NCCL inside a graph, and the watch for dead ranks."""

import copy
import threading

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import fastcore_at as fat
from fastcore_at.engine import launcher, reduction
from fastcore_at.engine.ranks import Ranks
from tests.support.tiny import assert_same_state, batch, quick, sgd, stripes, tiny_resnet


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    yield lambda backend: distributed.init_process_group(
        backend, store=distributed.HashStore(), rank=0, world_size=1
    )
    launcher._leave()


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["law", "pgi", "las-awp"])
def test_the_all_reduce_is_captured_with_nccl(method, group_of_one, monkeypatch):
    group_of_one("nccl")
    monkeypatch.setattr(reduction, "_BUCKET_BYTES", 1024)
    monkeypatch.setattr(reduction, "_LAST_BUCKET_BYTES", 64)
    captured, all_reduce = [], distributed.all_reduce

    def watched(tensor, *args, **options):
        if options.get("async_op"):
            captured.append(torch.cuda.is_current_stream_capturing())
        return all_reduce(tensor, *args, **options)

    monkeypatch.setattr(distributed, "all_reduce", watched)
    model = tiny_resnet().cuda()
    twin, options = copy.deepcopy(model), {"seed": 1, "samples": 16, "epochs": 3, **quick(method)}
    shared = fat.make_step(DistributedDataParallel(model), sgd(model, lr=0.01), method, **options)
    alone = fat.make_step(twin, sgd(twin, lr=0.01), method, **options)
    try:
        for turn in range(3):
            given = *batch(16, device="cuda"), torch.arange(16, device="cuda")
            for step in (shared, alone):
                torch.manual_seed(turn)
                step(*given)
        assert shared.captured and sum(captured) > 2
        assert_same_state(model.state_dict(), twin.state_dict(), 1e-4)
    finally:
        shared.close()


@pytest.mark.gpu
def test_a_run_trains_and_resumes_with_nccl(group_of_one, tmp_path, capsys):
    group_of_one("nccl")
    for _ in range(2):
        run = fat.train("law", stripes(), model="resnet8", epochs=2, batch_size=16, out=tmp_path / "run")
    said = capsys.readouterr().err
    assert "ranks: 1" in said and "already finished" in said and len(run.history) == 2


def test_a_rank_that_hangs_on_a_dead_one_is_ended(group_of_one, monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("Connection closed by peer")

    group_of_one("gloo")
    ranks, ended = Ranks(distributed.group.WORLD), threading.Event()
    monkeypatch.setattr(launcher, "_BEAT_SECONDS", 0.01)
    monkeypatch.setattr(launcher, "_GRACE_SECONDS", 0.01)
    monkeypatch.setattr(launcher.os, "_exit", lambda code: ended.set())
    with launcher._watching(ranks):
        assert not ended.wait(0.2)
        monkeypatch.setattr(distributed, "all_reduce", broken)
        assert ended.wait(30)
    assert "error: Another rank has died" in capsys.readouterr().err


def test_a_job_that_cannot_be_joined_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(fat.InputError, match=r"cannot be joined.*MASTER_ADDR"):
        fat.train("law", stripes(), device="cpu", out=tmp_path / "run")
