"""The devices that a sweep's workers take, and the environment that gives each its own."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from fastcore_at.engine.launcher import is_launched
from fastcore_at.engine.precision import choose_device
from fastcore_at.errors import InputError
from fastcore_at.options import listed


@dataclass(frozen=True)
class Slot:
    name: str
    """As the user knows it."""
    device: str
    """As its worker does."""
    environment: dict[str, str]


def slots_for(devices: str | torch.device | Iterable[str]) -> list[Slot]:
    """auto and cuda are every visible GPU. A device that is named twice gets two workers."""
    if is_launched():
        raise InputError("A sweep starts a process for each GPU by itself. Run it without torchrun.")
    given = str(devices).split(",") if isinstance(devices, str | torch.device) else devices
    names = [name for each in given for name in _spelt_out(str(each).strip())] or listed("device", ())
    threads = str(max(torch.get_num_threads() // len(names), 1))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    slots = []
    for name in names:
        kind, _, index = name.partition(":")
        # The streaming loaders divide the cores by LOCAL_WORLD_SIZE.
        environment = {"OMP_NUM_THREADS": threads, "LOCAL_WORLD_SIZE": str(len(names))}
        if kind == "cuda":
            # A worker that sees one GPU cannot leave a context on another.
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)].strip() if visible else index
        slots.append(Slot(name, kind, environment))
    return slots


def _spelt_out(name: str) -> list[str]:
    if name in ("auto", "cuda") and (count := torch.cuda.device_count()):
        return [f"cuda:{index}" for index in range(count)]
    return [str(choose_device(name))]
