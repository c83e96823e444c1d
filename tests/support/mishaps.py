"""For a sweep's worker: a method that meets the accidents which a test lists, and a collapsed model."""

import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fastcore_at.methods.random_starts import FgsmBr

NAME = "tests.support.mishaps:Unlucky"


def arrange(*mishaps):
    Path("mishaps").write_text(" ".join(mishaps))


def workers():
    """The process of each epoch that has ended so far."""
    return [int(pid) for pid in Path("workers").read_text().split()]


class Unlucky(FgsmBr):
    def close_epoch(self, network, review):
        with Path("workers").open("a") as record:
            print(os.getpid(), file=record)
        mishap, *later = Path("mishaps").read_text().split() or ["none"]
        arrange(*later)
        if mishap == "raise":
            raise RuntimeError("a <bug>\nin two lines")
        if mishap == "memory":
            raise MemoryError
        if mishap == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        if mishap == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if mishap.startswith("SIG"):
            # The sweep that the test started. This run hears of it from there, and stops at its next step.
            os.kill(os.getppid(), signal.Signals[mishap])
            time.sleep(1.5)
        return {}


class Rippled(nn.Module):
    """Collapsed: right on clean `grid_images` and a whole step of 8/255 away, and wrong in between."""

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(3, num_classes)
        nn.init.eye_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x):
        on_grid = torch.cos(2 * torch.pi * 255 / 8 * x).mean((1, 2, 3))
        return self.head(x.mean((2, 3))) * (on_grid[:, None] - 0.5)


def grid_images(count=60):
    """The class is the brightest channel."""
    labels = np.arange(count) % 3
    images = (
        8 * np.random.default_rng(0).integers(2, 8, (count, 8, 8, 3)) + 160 * np.eye(3)[labels, None, None]
    )
    return images.astype(np.uint8), labels
