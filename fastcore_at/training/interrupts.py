"""Turns SIGTERM and Ctrl-C into a request, so that a run stops between steps and saves."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from fastcore_at.engine.ranks import Ranks

_POLL_SECONDS, _MOST_STEPS_BETWEEN_POLLS = 0.5, 64


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield the list of signals received. At the end the first is raised again, for its usual handler."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    handled = [
        number for number in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(number) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, note) for number in handled}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if received:
        signal.raise_signal(received[0])


class Poll:
    """Signals and clocks differ from rank to rank. This makes all ranks act on them at the same step."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._interval, self._left, self._at = ranks, 1, 1, time.perf_counter()

    def __call__(self, *wishes: bool) -> list[bool]:
        """Whether any rank has each wish. Asking them takes time, so most calls just say no."""
        if not self._ranks.joined:
            return list(wishes)
        self._left -= 1
        if self._left:
            return [False] * len(wishes)
        fitting = int(self._interval * _POLL_SECONDS / (time.perf_counter() - self._at))
        proposed = max(min(fitting, 2 * self._interval, _MOST_STEPS_BETWEEN_POLLS), 1)
        shortest, *wished = self._ranks.most(-proposed, *wishes)
        self._interval, self._left, self._at = -shortest, -shortest, time.perf_counter()
        return list(map(bool, wished))
