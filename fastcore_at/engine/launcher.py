"""Joins the job that torchrun started, and ends this process if another of the job dies."""

import atexit
import contextlib
import datetime
import functools
import gc
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed

from fastcore_at.engine.precision import choose_device
from fastcore_at.engine.ranks import ALONE, RankLost, Ranks
from fastcore_at.errors import InputError

logger = logging.getLogger("fastcore_at")

# For all ranks to start, and for the slowest to tune its kernels.
_PATIENCE = datetime.timedelta(hours=1)
_BEAT_SECONDS = 1.0
_SILENCE = datetime.timedelta(minutes=5)
# The main thread gets this long to notice by itself. It cannot while it waits for a replay that hangs.
_GRACE_SECONDS = 10.0


def is_launched() -> bool:
    if not distributed.is_available():
        return False
    several = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return distributed.is_initialized() or several or distributed.is_torchelastic_launched()


def is_leader() -> bool:
    return not is_launched() or os.environ.get("RANK", "0") == "0"


def own_device(name: str | torch.device) -> torch.device:
    """In a job, `auto` and `cuda` are the GPU with this process's number on its machine."""
    device = choose_device(name)
    if device.type == "cuda" and is_launched() and not distributed.is_initialized():
        local = int(os.environ.get("LOCAL_RANK", 0))
        if ":" in str(name) and device.index != local and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
            raise InputError(f"Each rank needs a GPU of its own, not {name}. Use CUDA_VISIBLE_DEVICES.")
        # A scheduler may show each process only its own GPU.
        if ":" not in str(name) and not (torch.cuda.device_count() == 1 and "SLURM_LOCALID" in os.environ):
            return choose_device(f"cuda:{local}")
    return device


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """All processes of the job, if there is one. Inside, only rank 0 logs anything short of an error."""
    if not is_launched():
        yield ALONE
        return
    if not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        except (ValueError, distributed.DistError) as error:
            raise InputError(f"RANK and WORLD_SIZE are set, but the job cannot be joined: {error}") from error
        atexit.register(_leave)
    try:
        ranks, level = Ranks(distributed.group.WORLD), logger.level
        _beat_group(distributed.group.WORLD)
    except RuntimeError as error:
        atexit.unregister(_leave)
        raise RankLost(f"The ranks could not meet, as when one dies while it starts: {error}") from error
    logger.setLevel(level if ranks.leads else logging.ERROR)
    try:
        with _watching(ranks):
            yield ranks
            ranks.most(0)
    except BaseException:
        # Taking leave would wait for ranks that may be gone.
        atexit.unregister(_leave)
        raise
    finally:
        logger.setLevel(level)


def _leave() -> None:
    if distributed.is_initialized():
        # NCCL waits until every graph that holds one of its calls is freed.
        gc.collect()
        distributed.destroy_process_group()


@functools.cache
def _beat_group(world: Any) -> Any:
    return distributed.new_group(timeout=_SILENCE, backend="gloo")


@contextlib.contextmanager
def _watching(ranks: Ranks) -> Iterator[None]:
    """NCCL's own watchdog does not see into a replay, which would wait for a dead rank for ever."""
    group, leaving = _beat_group(distributed.group.WORLD), threading.Event()

    def watch() -> None:
        lost, gone = "Another rank has died, or cannot be reached", torch.tensor(-1, device="cpu")
        with contextlib.suppress(RuntimeError):
            while gone < 0:
                gone.fill_(ranks.rank if leaving.wait(_BEAT_SECONDS) else -1)
                distributed.all_reduce(gone, distributed.ReduceOp.MAX, group)
            lost = f"Rank {int(gone)} has stopped"
        if not leaving.wait(_GRACE_SECONDS):
            with contextlib.suppress(OSError):
                advice = "Its own output says why. The same command resumes from the last save."
                print(f"error: {lost}. {advice}", file=sys.stderr, flush=True)
            os._exit(1)

    thread = threading.Thread(target=watch, name="fastcore-at ranks", daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(_GRACE_SECONDS)
