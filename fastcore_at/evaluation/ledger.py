"""Which runs are over and what they found, in memory and in the file that an evaluation resumes from."""

import contextlib
import hashlib
import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore_at.errors import InputError
from fastcore_at.evaluation.judge import Judge
from fastcore_at.evaluation.protocol import Protocol
from fastcore_at.models.checkpoint import read_tensors, write_tensors

logger = logging.getLogger("fastcore_at")

_KIND = "evaluation progress"
_SAVING_SECONDS = 20.0
_ARRAYS = ("done", "winner", "doubted", "blind")
_PROBED_SAMPLES = 16


@dataclass
class Record:
    """One attack's verdicts. A job is a run on a sample, and has the number `run * samples + sample`."""

    done: np.ndarray
    """By run and sample."""
    winner: np.ndarray
    """The first run that broke each sample, or else the number of runs."""
    doubted: np.ndarray
    """The search on a surrogate went wrong on the sample, so it is for the plain model."""
    blind: np.ndarray
    """The plain model, too, gave a useless gradient."""
    examples: dict[int, Tensor] = field(default_factory=dict)

    @property
    def broken(self) -> np.ndarray:
        return self.winner < len(self.done)

    def merge(self, other: "Record") -> None:
        """Take in the verdicts that another rank has come to."""
        self.examples |= {n: image for n, image in other.examples.items() if other.winner[n] < self.winner[n]}
        np.minimum(self.winner, other.winner, out=self.winner)
        self.done |= other.done
        self.doubted |= other.doubted
        self.blind |= other.blind

    def is_open(self, runs: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Whether each of these runs is still to be done. The two arrays broadcast.

        Runs before the winner go on, so that the example kept does not depend on the order of the work.
        """
        return ~self.done[runs, samples] & (runs < self.winner[samples])

    def open_runs(self, samples: np.ndarray) -> np.ndarray:
        """How many runs each of the numbered `samples` has left."""
        return self.is_open(np.arange(len(self.done))[:, None], samples).sum(0)


class Ledger:
    def __init__(self, keeps_examples: bool = False) -> None:
        self.keeps_examples = keeps_examples
        self.records: dict[str, Record] = {}

    def record(self, label: str, runs: int, samples: int) -> Record:
        if label not in self.records:
            done, doubted, blind = (np.zeros(shape, bool) for shape in ((runs, samples), samples, samples))
            self.records[label] = Record(done, np.full(samples, runs), doubted, blind)
        return self.records[label]

    def credit(self, record: Record, runs: np.ndarray, samples: np.ndarray, images: Tensor) -> None:
        """Enter confirmed successes."""
        kept = images.to("cpu", memory_format=torch.contiguous_format) if self.keeps_examples else None
        for place, (run, sample) in enumerate(zip(runs.tolist(), samples.tolist(), strict=True)):
            if run < record.winner[sample]:
                if kept is not None:
                    record.examples[sample] = kept[place]
                record.winner[sample] = run

    def checkpoint(self, now: bool = False) -> None:
        """Called whenever the records are whole. This ledger lives in memory only."""

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """However the block ends."""
        try:
            yield
        finally:
            self.checkpoint(now=True)


class StoredLedger(Ledger):
    """Takes up the records in `path`, if they are of the same model, samples and threat."""

    def __init__(self, path: Path, judge: Judge, protocol: Protocol, keeps_examples: bool) -> None:
        super().__init__(keeps_examples)
        if not path.parent.is_dir() or path.is_dir():
            raise InputError(f"resume must name a file in a folder that exists, not {path}.")
        self._path, self._saved_at = path, time.monotonic()
        self._facts = {
            "model": _digest(list(itertools.chain(judge.model.parameters(), judge.model.buffers()))),
            "data": _digest([judge.x, judge.labels])
            if isinstance(judge.x, Tensor)
            else judge.x.fingerprint(),
            **{name: getattr(protocol, name) for name in ("eps", "norm", "seed", "precision")},
            "keep_examples": keeps_examples,
        }
        # The same weights may serve another forward.
        first = np.arange(min(len(judge.x), _PROBED_SAMPLES))
        with judge.sitting():
            self._logits = judge.logits(judge.images(first), _PROBED_SAMPLES).nan_to_num(0, 0, 0)
        self._has_failed = False
        if path.exists():
            stored = read_tensors(path)
            try:
                self._take_up(*stored, judge)
            except (LookupError, TypeError):
                raise self._damaged() from None

    def record(self, label: str, runs: int, samples: int) -> Record:
        if (record := super().record(label, runs, samples)).done.shape != (runs, samples):
            raise self._damaged()
        return record

    def _damaged(self) -> InputError:
        return InputError(f"The progress in {self._path} is damaged. Delete it to start afresh.")

    def checkpoint(self, now: bool = False) -> None:
        if not now and time.monotonic() - self._saved_at < _SAVING_SECONDS:
            return
        tensors = {"logits": self._logits}
        for label, record in self.records.items():
            tensors |= {f"{label}/{name}": torch.from_numpy(getattr(record, name)) for name in _ARRAYS}
            if record.examples:
                tensors[f"{label}/index"] = torch.tensor(list(record.examples), device="cpu")
                tensors[f"{label}/images"] = torch.stack(list(record.examples.values()))
        try:
            write_tensors(self._path, tensors, {"kind": _KIND, "records": list(self.records), **self._facts})
        except OSError as error:
            # The verdicts are still in memory, and stopping would lose them.
            if not self._has_failed:
                logger.warning("Going on without saving progress to %s: %s.", self._path, error.strerror)
            self._has_failed = True
        self._saved_at = time.monotonic()

    def _take_up(self, tensors: dict[str, Tensor], facts: dict[str, Any], judge: Judge) -> None:
        if facts.get("kind") != _KIND:
            raise InputError(
                f"{self._path} does not hold an evaluation's progress. Give resume another path."
            )
        differing = [name for name, value in self._facts.items() if facts.get(name) != value]
        if not differing and not _alike(tensors["logits"], self._logits):
            differing = ["model"]
        if differing:
            logger.warning(
                "Starting afresh: %s was saved with another %s.", self._path, " and ".join(differing)
            )
            return
        for label in facts["records"]:
            done, winner, doubted, blind = (tensors[f"{label}/{name}"].numpy() for name in _ARRAYS)
            record = Record(done, winner, doubted, blind)
            if f"{label}/index" in tensors:
                record.examples.update(
                    zip(tensors[f"{label}/index"].tolist(), tensors[f"{label}/images"], strict=False)
                )
            if not self._is_whole(record, judge):
                raise self._damaged()
            self.records[label] = record

    def _is_whole(self, record: Record, judge: Judge) -> bool:
        by_sample = record.done[0], record.winner, record.doubted, record.blind
        return (
            all(array.shape == judge.labels.shape for array in by_sample)
            and [array.dtype for array in by_sample] == [bool, np.int64, bool, bool]
            and bool(((record.winner >= 0) & (record.winner <= len(record.done))).all())
            and record.examples.keys() >= set(np.flatnonzero(record.broken & self.keeps_examples).tolist())
            and all(image.shape == judge.shape for image in record.examples.values())
        )


def open_ledger(path: str | Path | None, judge: Judge, protocol: Protocol, keeps_examples: bool) -> Ledger:
    return (
        Ledger(keeps_examples) if path is None else StoredLedger(Path(path), judge, protocol, keeps_examples)
    )


def _alike(saved: Tensor, found: Tensor) -> bool:
    return saved.shape == found.shape and bool((saved - found).abs().max() <= 1e-4 * found.abs().max())


def _digest(tensors: list[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
        for block in torch.atleast_1d(tensor.detach()).split(1024):
            digest.update(block.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
