"""Work on many images at once. Threads are enough: Pillow frees the GIL while it decodes and encodes."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fastcore_at.loaders.machine import cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# Handing a thread fewer pixels than this costs more than it saves.
_PIXELS_A_TASK = 1 << 18


class Workers:
    """Threads that share out the images of one batch. Several callers may use them at once."""

    def __init__(self, count: int) -> None:
        self.count, self._pool = count, ThreadPoolExecutor(count, "fastcore-at-reader")

    def share(self, work: Callable[[range], None], images: int, pixels_each: float) -> None:
        tasks = min(self.count, images, math.ceil(images * pixels_each / _PIXELS_A_TASK))
        parts = [range(first, images, tasks) for first in range(tasks)]
        list((map if tasks == 1 else self._pool.map)(work, parts))

    def close(self) -> None:
        self._pool.shutdown()


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """`map` on threads. Unlike `Executor.map` it runs only a little ahead, so results never pile up."""
    workers = workers or cores()
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
