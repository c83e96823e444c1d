"""What a report is made from."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fastcore_at.options import in_255ths
from fastcore_at.reporting.manifest import Published

Status = Literal["finished", "unfinished", "not started", "failed", "unreadable"]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@dataclass(frozen=True)
class Conditions:
    """Scores share a column only if these are equal."""

    data: str = field(compare=False)
    content: str
    """Tells sets of images apart, whatever their names."""
    split: str
    samples: int
    eps: float
    norm: str
    in_training: bool = False
    """Whether these are the scores of the run's own validation, rather than of `eval`."""
    balanced: bool = False

    def __str__(self) -> str:
        images = f"{counted(self.samples, 'image')} of {self.data}, {self.split} split"
        remarks = ["class-balanced"] * self.balanced + ["scored during training"] * self.in_training
        return ", ".join([images, f"eps {in_255ths(self.eps)} ({self.norm})", *remarks])


class Attack(NamedTuple):
    name: str
    title: str
    """What evaluation allows it to be called."""
    step_size: float | None = None
    """None for the usual one."""
    restarts: int = 1

    def __str__(self) -> str:
        plain = self.name.capitalize() if self.name in ("clean", "square") else self.name.upper()
        remarks = ["reference code"] if self.name == "aa-reference" else []
        remarks += [f"step {in_255ths(self.step_size)}"] if self.step_size is not None else []
        remarks += [f"{self.restarts} restarts"] if self.restarts > 1 else []
        title = plain if self.title == self.name else self.title
        return f"{title} ({', '.join(remarks)})" if remarks else title


@dataclass(frozen=True)
class Score:
    conditions: Conditions
    checkpoint: str
    attack: Attack
    accuracy: float
    chose_checkpoint: bool = False
    """Whether the same images picked this checkpoint."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Probe:
    """A closer look at one checkpoint."""

    conditions: Conditions
    checkpoint: str
    curves: dict[str, list[list[float]]]
    """For eps, steps and step_size, pairs of a value and the accuracy under PGD."""
    warnings: list[str]
    class_names: list[str]
    arrays: dict[str, np.ndarray]
    """`loss` and `margin` on a square of `offsets`; `clean` and `attacked` images, `labels` and `guesses`."""


@dataclass
class Trial:
    """One run, or a sweep's cell that has none."""

    folder: Path
    seed: int | None
    status: Status
    detail: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """All that defines the run, but its seed."""
    data: str = ""
    history: list[dict[str, Any]] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    probe: Probe | None = None
    why_no_probe: str = ""

    @property
    def name(self) -> str:
        return self.folder.name if self.seed is None else f"seed {self.seed}"

    @property
    def collapse(self) -> int | None:
        """The epoch by which it first collapsed."""
        return next((row["epoch"] for row in self.history if row.get("collapsed")), None)

    @property
    def seconds(self) -> float:
        """Of training steps, without validation and saving."""
        return sum(row["seconds"] for row in self.history)

    @property
    def peak_memory(self) -> int | None:
        return max((row["peak_memory"] for row in self.history if row.get("peak_memory")), default=None)

    def accuracy(self, conditions: Conditions, checkpoint: str, attack: Attack) -> float | None:
        """Of repeated evaluations, the lowest."""
        key = conditions, checkpoint, attack
        return min(
            (s.accuracy for s in self.scores if (s.conditions, s.checkpoint, s.attack) == key), default=None
        )


def hardware_of(trials: Iterable[Trial]) -> set[str]:
    """Holds "" if an epoch did not record its hardware."""
    return {row.get("hardware", "") for trial in trials for row in trial.history}


@dataclass
class Group:
    """Runs that differ only in their seed."""

    label: str
    method: str
    trials: list[Trial]
    sweep: Path | None = None
    published: Published | None = None
    missing: str = ""
    """Why it cannot be run."""
    notes: list[str] = field(default_factory=list)

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "finished"]

    @property
    def settings(self) -> dict[str, Any]:
        return next((trial.settings for trial in self.trials if trial.settings), {})


@dataclass
class Study:
    title: str
    groups: list[Group]
    notes: list[str] = field(default_factory=list)


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation, which one value lacks."""
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.fmean(values), statistics.stdev(values) if values[1:] else None, len(values))

    def text(self, digits: int, unit: float = 1) -> str:
        parts = (part for part in (self.mean, self.deviation) if part is not None)
        return " ± ".join(f"{part / unit:.{digits}f}" for part in parts)
