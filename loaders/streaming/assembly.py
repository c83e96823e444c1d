"""Fills a slot with one batch, from the set and its extra data, whatever goes wrong with single samples."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from fastcore_at.errors import InputError
from fastcore_at.loaders.lazyset import LazySet
from fastcore_at.loaders.parallel import Workers
from fastcore_at.loaders.streaming.crops import boxes_of
from fastcore_at.loaders.streaming.host import HostReader
from fastcore_at.loaders.streaming.slots import Slot

_STAND_IN_TRIES = 32


class Job(NamedTuple):
    indices: np.ndarray
    draws: np.ndarray | None = None
    """For random boxes."""


class Decoder(Protocol):
    """Another library's way from rows of a store to resized boxes. Several threads may call it at once."""

    def decode(self, rows: np.ndarray, boxes: np.ndarray, slot: Slot, first: int) -> np.ndarray:
        """Which rows it decoded. They lie end to end in the slot's device images, from `first` on."""


class Assembler:
    """Samples are numbered through `sets`. One that fails gets a stand-in if `replaces`, else black."""

    def __init__(
        self,
        sets: Sequence[LazySet],
        decoders: Sequence[Decoder | None],
        least_area: float,
        workers: Workers,
        replaces: bool,
    ) -> None:
        self._sets, self._decoders, self._least_area, self._replaces = sets, decoders, least_area, replaces
        self._workers = workers
        self._readers = [HostReader(data, least_area, workers) for data in sets]

    def fill(self, slot: Slot, job: Job) -> dict[int, str]:
        """Returns the indices of the samples that would not decode, with the causes."""
        rows, labels, indices = slot.host.facts.numpy()[:, : len(job.indices)]
        failures, filled, start = {}, 0, 0
        for data, decoder, reader in zip(self._sets, self._decoders, self._readers, strict=True):
            own = job.indices - start
            members = places = np.flatnonzero((own >= 0) & (own < len(data)))
            if decoder and len(places):
                boxes = boxes_of(data, own[places], _draws(job, places), self._least_area)
                done = decoder.decode(data.rows[own[places]], boxes, slot, filled)
                rows[places[done]] = np.arange(filled, filled := filled + int(done.sum()))
                places = places[~done]
            if len(places):
                part = slice(filled, filled := filled + len(places))
                rows[places], out = np.arange(part.start, part.stop), slot.host.images.numpy()[part]
                for at, cause in reader.read(own[places], _draws(job, places), out).items():
                    place, blank = places[at : at + 1], out[at : at + 1]
                    failures[int(job.indices[place[0]])], blank[:] = cause, 0
                    if self._replaces:
                        own[place] = _stand_in(reader, len(data), own[place], _draws(job, place), blank)
                slot.upload(part)
            labels[members], indices[members] = data.labels[own[members]], own[members] + start
            start += len(data)
        return failures

    def close(self) -> None:
        self._workers.close()


def _draws(job: Job, places: np.ndarray) -> np.ndarray | None:
    return None if job.draws is None else job.draws[places]


def _stand_in(
    reader: HostReader, count: int, failed: np.ndarray, draws: np.ndarray | None, out: np.ndarray
) -> np.ndarray:
    """Reads another sample into `out`: always the same one, so that a resumed run equals an unbroken one."""
    for other in np.random.default_rng(failed).integers(count, size=(_STAND_IN_TRIES, 1)):
        if not (failures := reader.read(other, draws, out)):
            return other
    raise InputError(
        f"The data can no longer be read: {_STAND_IN_TRIES} images in a row failed. The last: {failures[0]}"
    )
