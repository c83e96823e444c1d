"""The sweep's handle on one worker process."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from fastcore_at.training.sweeps.devices import Slot

SECONDS_TO_SAVE = 60.0
"""After it is asked to stop, and before it is killed."""

# Not multiprocessing, which would import the caller's script again and run its sweep a second time.
# It runs under -P, so that a json.py in the working folder is not imported.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from fastcore_at.training.sweeps.worker import main; main(*json.loads(sys.argv[2]))"
)


class Worker:
    def __init__(self, slot: Slot, lock: int, log: Path) -> None:
        """`log` takes its output until it has a cell."""
        self.slot, self.ready = slot, False
        (its_orders, orders), (self._events, its_events) = os.pipe(), os.pipe()
        arguments = [list(map(str, sys.path)), [slot.device, its_orders, its_events]]
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _START, *map(json.dumps, arguments)],
                env=os.environ | slot.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(its_orders, its_events, lock),
                # Out of the terminal's reach: the sweep passes one Ctrl-C on, once.
                start_new_session=True,
            )
        os.close(its_orders)
        os.close(its_events)
        os.set_blocking(self._events, False)
        self._orders, self._unread = os.fdopen(orders, "wb", buffering=0), b""

    def fileno(self) -> int:
        return self._events

    def send(self, order: dict[str, Any]) -> None:
        # A worker that has died is found by `ending`.
        with contextlib.suppress(BrokenPipeError):
            self._orders.write(json.dumps(order).encode() + b"\n")

    def events(self) -> list[dict[str, Any]]:
        with contextlib.suppress(BlockingIOError):
            while block := os.read(self._events, 2**16):
                self._unread += block
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def ending(self) -> str | None:
        """How the process ended, if it has. Its pipe would not say: a child of its own may hold that open."""
        # Without reaping it, so that its number is still its group's when `close` kills that.
        ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        if ended.si_code == os.CLD_EXITED:
            return f"ended with status {ended.si_status}"
        hint = ", as happens when memory runs out" if ended.si_status == signal.SIGKILL else ""
        return f"died of signal {ended.si_status} ({signal.strsignal(ended.si_status)}){hint}"

    def ask_to_stop(self) -> None:
        self._orders.close()

    def close(self) -> None:
        """Kills it, with any processes that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._orders.close()
        os.close(self._events)
