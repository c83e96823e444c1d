"""Turns SIGTERM, SIGHUP and Ctrl-C into a request, so that a run stops between steps and saves."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

from fastcore_at.engine.ranks import Ranks
from fastcore_at.errors import FastcoreError

TERMINATIONS = (signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS, _MOST_STEPS_BETWEEN_POLLS = 0.5, 64


class Stopped(FastcoreError):
    """A signal ended the work early. Its arguments are what happened and, if it can, how to go on."""

    def __str__(self) -> str:
        return " ".join(self.args)


@contextlib.contextmanager
def deferred_signals(
    say: Callable[[str], None], numbers: Sequence[int] = (*TERMINATIONS, signal.SIGINT)
) -> Iterator[list[int]]:
    """Yield the list of signals received. The block answers one by saving, and raising `Stopped`.

    That is said, and the first signal then goes to its usual handler. A second Ctrl-C does not wait.
    """
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            if callable(usual := before[signal.SIGINT]):
                usual(number, frame)
            raise KeyboardInterrupt
        received.append(number)

    is_main, stopped = threading.current_thread() is threading.main_thread(), None
    handled = [number for number in numbers if is_main and signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, note) for number in handled}
    try:
        yield received
    except Stopped as stop:
        stopped = stop
        # The KeyboardInterrupt that follows a Ctrl-C says how to go on.
        say(stop.args[0] if received[:1] == [signal.SIGINT] else str(stop))
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if received:
        signal.raise_signal(received[0])
    if stopped:
        raise stopped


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
