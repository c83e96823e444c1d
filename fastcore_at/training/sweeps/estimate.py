"""How long the rest of a sweep will take: counted work, at the speeds measured so far."""

import math
import statistics
import time
from collections.abc import Sequence

from fastcore_at.evaluation.names import REFERENCE
from fastcore_at.evaluation.protocol import read_protocol
from fastcore_at.evaluation.suites import plans_for
from fastcore_at.reporting.manifest import CHECKPOINTS, Scoring
from fastcore_at.training.sweeps.checks import Preview
from fastcore_at.training.sweeps.plan import Task

# An attack stops at its first success, so only about this share of the images costs all its steps.
_SURVIVING = 0.5


def training_work(preview: Preview) -> float:
    forward, to_input, to_weights = preview.method.passes()
    passes = (forward + to_input + 2 * to_weights) * preview.images * preview.settings.epochs
    return passes * preview.forward_flops


def scoring_work(preview: Preview, scoring: Scoring) -> float:
    """Of one checkpoint."""
    protocol = read_protocol({"eps": scoring.eps, "norm": scoring.norm}, math.prod(preview.shape))
    names = ["aa" if name == REFERENCE else name for name in scoring.attacks]
    plans = [plan for name in names for plan in plans_for(name, protocol, preview.classes)]
    passes = sum(plan.runs * plan.attack.steps * (1 if plan.name == "square" else 2) for plan in plans)
    images = min(scoring.samples or preview.test_images, preview.test_images)
    return (1 + _SURVIVING * passes) * images * preview.forward_flops


class Estimate:
    def __init__(self, tasks: Sequence[Task], scoring: Scoring) -> None:
        self._training = {task: training_work(task.preview) for task in tasks}
        self._scoring = {task: scoring_work(task.preview, scoring) for task in tasks}
        self._row_rates: dict[str, float] = {}
        self._scoring_rates: list[float] = []
        self._starts: list[float] = []
        self._training_left = {task: 0.0 for task in tasks if task.is_trained}
        self._scoring_since: dict[Task, float] = {}

    def paced(self, task: Task, whole: float, left: float, start_up: float) -> None:
        """A run's own forecast, in seconds."""
        if start_up and task not in self._training_left:
            self._starts.append(start_up)
        self._row_rates[task.row.label], self._training_left[task] = whole / self._training[task], left

    def trained(self, task: Task) -> None:
        self._training_left[task], self._scoring_since[task] = 0.0, time.monotonic()

    def scored(self, task: Task, seconds: float | None) -> None:
        self._scoring_since[task] = time.monotonic()
        if seconds is not None:
            self._scoring_rates.append(seconds / self._scoring[task])

    def seconds_left(self, tasks: Sequence[Task], workers: int) -> float | None:
        """None until something has been timed."""
        if not (rates := list(self._row_rates.values()) or self._scoring_rates) or not tasks:
            return None
        each = [self._seconds_of(task, statistics.median(rates)) for task in tasks]
        return max(sum(each) / workers, *each)

    def _seconds_of(self, task: Task, usual_rate: float) -> float:
        training = self._training_left.get(task)
        if training is None:
            start_up = statistics.median_low(self._starts or [0.0])
            training = start_up + self._row_rates.get(task.row.label, usual_rate) * self._training[task]
        once = statistics.median_low(self._scoring_rates or [usual_rate]) * self._scoring[task]
        spent = time.monotonic() - self._scoring_since[task] if task in self._scoring_since else 0.0
        return training + max(once * (len(CHECKPOINTS) - len(task.cell.evaluations)) - min(spent, once), 0.0)
