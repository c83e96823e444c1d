"""Which samples each rank takes at each step. Every loader follows this, so all give the same batches."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastcore_at.errors import InputError

# Beside the seed and the epoch, these keep the draws apart.
_EXTRA_DRAW, _CROP_DRAW = 1, 2


def batch_sizes(samples: int, batch_size: int, world: int = 1) -> list[int]:
    """One epoch's global batches, each of which `world` ranks can share equally.

    A last one under a quarter full is dropped: its statistics are mostly noise.
    """
    full, rest = divmod(samples, batch_size)
    rest -= rest % world
    keeps_rest = not full or (rest > world and 4 * rest >= batch_size)
    return [batch_size] * full + [rest] * keeps_rest


def evaluation_parts(samples: int, batch_size: int, rank: int, world: int) -> list[np.ndarray]:
    """One rank's batches of a pass that counts each sample once. Empty ones are left out."""
    _check_sharding(batch_size, rank, world)
    batches = (np.arange(first, min(first + batch_size, samples)) for first in range(0, samples, batch_size))
    return [part for batch in batches if len(part := np.array_split(batch, world)[rank])]


@dataclass(frozen=True)
class Order:
    """A rank takes its contiguous part of each global batch of `batch_size` samples.

    `extra_share` of each batch comes from `extra` further samples, which are numbered from `samples` on.
    """

    samples: int
    batch_size: int
    seed: int = 0
    rank: int = 0
    world: int = 1
    extra: int = 0
    extra_share: float = 0.0

    def __post_init__(self) -> None:
        _check_sharding(self.batch_size, self.rank, self.world)
        if self.batch_size % self.world:
            raise InputError(
                f"{self.world} ranks cannot share a batch of {self.batch_size} equally. "
                f"Make the batch size a multiple of {self.world}."
            )
        if self.samples < self.world:
            raise InputError(f"There are {self.samples} training images, too few for {self.world} ranks.")
        if self.extra_share and not self.extra:
            raise InputError("A share of extra data needs extra data.")
        size = min(self.batch_size, self.samples)
        if self.extra and not (0 < self.extra_share < 1 and 0 < round(self.extra_share * size) < size):
            raise InputError(
                f"The share of extra data must lie between 0 and 1, and leave a batch of {size} "
                f"samples of both kinds. {self.extra_share:g} does not."
            )

    @property
    def total(self) -> int:
        return self.samples + self.extra

    @cached_property
    def sizes(self) -> list[int]:
        """A rank's batches in one epoch, the same on every rank."""
        return [size // self.world for size in batch_sizes(self.samples, self.batch_size, self.world)]

    def indices(self, epoch: int) -> np.ndarray:
        """This rank's batches of an epoch, end to end."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self.samples)
        order = order[: sum(self.sizes) * self.world]
        if self.extra:
            is_extra = np.concatenate([self._extra_places(size * self.world) for size in self.sizes])
            count, random = int(is_extra.sum()), np.random.default_rng([self.seed, epoch, _EXTRA_DRAW])
            # None comes a second time in an epoch before all have come once.
            drawn = random.choice(self.extra, min(count, self.extra), replace=False)
            order[is_extra] = self.samples + np.resize(drawn, count)
        last = len(order) - self.sizes[-1] * self.world
        full = order[:last].reshape(-1, self.world, self.sizes[0])[:, self.rank]
        return np.concatenate([full.ravel(), self._part(order[last:])])

    def crop_draws(self, epoch: int, batch: int, count: int) -> np.ndarray:
        """`count` uniform numbers for each sample of a batch. They do not depend on the number of ranks."""
        random = np.random.default_rng([self.seed, epoch, _CROP_DRAW, batch])
        return self._part(random.random((self.sizes[batch] * self.world, count)))

    def settled(self, epoch: int, batch: int) -> tuple[int, int]:
        """The same place, but the end of an epoch as the start of the next."""
        if epoch < 0 or not 0 <= batch <= len(self.sizes):
            raise InputError(f"There is no batch {batch} of epoch {epoch}: an epoch has {len(self.sizes)}.")
        return (epoch + 1, 0) if batch == len(self.sizes) else (epoch, batch)

    def _part(self, batch: np.ndarray) -> np.ndarray:
        return np.split(batch, self.world)[self.rank]

    def _extra_places(self, size: int) -> np.ndarray:
        """Evenly spaced, so that every rank's part has its share."""
        return np.diff(np.arange(size + 1) * round(self.extra_share * size) // size) > 0


def _check_sharding(batch_size: int, rank: int, world: int) -> None:
    if batch_size < 1:
        raise InputError(f"The batch size must be at least 1, not {batch_size}.")
    if not 0 <= rank < world:
        raise InputError(f"There is no rank {rank} among {world}.")
