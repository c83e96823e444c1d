"""A method that meets the accidents which a test lists, at the ends of its epochs, in a sweep's worker."""

import os
import signal
import time
from pathlib import Path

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
        if mishap == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if mishap.startswith("SIG"):
            # The sweep that the test started. This run hears of it from there, and stops at its next step.
            os.kill(os.getppid(), signal.Signals[mishap])
            time.sleep(1.5)
        return {}
