"""Parts a CPU's start-up from its training time."""

from collections.abc import Hashable


class ColdSteps:
    """The first step at each shape also builds kernels and maps memory.

    It still trains, so only what it takes beyond the epoch's other steps, image for image, is start-up.
    """

    def __init__(self) -> None:
        self._shapes: set[Hashable] = set()
        self._cold: list[tuple[int, float]] = []
        self._images, self._seconds, self._earlier = 0, 0.0, 0.0

    def begin_epoch(self) -> None:
        self._earlier, self._cold, self._images, self._seconds = self.start_up, [], 0, 0.0

    def add(self, side: int | None, images: int, seconds: float) -> None:
        if (side, images) in self._shapes:
            self._images, self._seconds = self._images + images, self._seconds + seconds
        else:
            self._shapes.add((side, images))
            self._cold.append((images, seconds))

    @property
    def in_epoch(self) -> float:
        if not self._images:
            return 0.0
        return sum(max(seconds - images * self._seconds / self._images, 0) for images, seconds in self._cold)

    @property
    def start_up(self) -> float:
        return self._earlier + self.in_epoch
