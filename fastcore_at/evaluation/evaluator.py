"""Runs attacks by name on one model and set of samples, as often as the weights change."""

import dataclasses
import functools
import gc
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fastcore_at.attacks import Threat
from fastcore_at.attacks.apgd import APGD
from fastcore_at.attacks.losses import margins
from fastcore_at.attacks.oracle import Oracle, lengths
from fastcore_at.engine.host_state import describe
from fastcore_at.engine.precision import DTYPES
from fastcore_at.engine.ranks import ALONE, Ranks
from fastcore_at.errors import FastcoreError, is_out_of_memory
from fastcore_at.evaluation import oracles, reference
from fastcore_at.evaluation.campaign import Campaign, Report
from fastcore_at.evaluation.judge import SMALLEST_BATCH, Judge
from fastcore_at.evaluation.ledger import Ledger, Record
from fastcore_at.evaluation.masking import attack_warnings, model_warnings
from fastcore_at.evaluation.names import REFERENCE
from fastcore_at.evaluation.pool import Searcher
from fastcore_at.evaluation.protocol import Protocol
from fastcore_at.evaluation.results import Evaluation, Examples, Progress, Stage
from fastcore_at.evaluation.suites import Plan, plans_for, target_count, title_of

logger = logging.getLogger("fastcore_at")

T = TypeVar("T")
OnProgress = Callable[[Progress], None]

_REFERENCE_BATCH = 250
# In true fp32 a GPU is full long before it is in 16 bits.
_MOST_EXACT_GPU_SLOTS = 256
# A slot's memory, in multiples of what the plain model keeps. Fused kernels need less, but for their proofs.
_EXACT_MEMORY, _NARROW_MEMORY = 4, 2


class Evaluator:
    """Keeps its graphs from call to call. `protocol` holds the precision and batch size that it chose.

    `most_slots` limits the batch size, which halves if memory runs out.
    Without `fuse`, the search runs the model's own layers.
    `ranks` divide the samples among them, and each gets the whole result.
    """

    def __init__(
        self,
        judge: Judge,
        protocol: Protocol,
        *,
        fuse: bool = True,
        capture: bool = True,
        most_slots: int = 2**20,
        ranks: Ranks = ALONE,
    ) -> None:
        self._ranks = ranks
        self.judge, self._fuse, self._captured, precision = judge, fuse, capture, protocol.precision
        with judge.sitting():
            self._gradient_fault, kept = oracles.try_backward(judge)
            if self._gradient_fault or judge.dtype != torch.float32:
                precision = "fp32"
            elif precision == "auto":
                precision = oracles.best_precision(judge) if fuse else "fp32"
        exact = min(protocol.batch_size or oracles.default_slots(judge, _EXACT_MEMORY * kept), most_slots)
        slots = min(protocol.batch_size or oracles.default_slots(judge, _NARROW_MEMORY * kept), most_slots)
        exact = min(exact, _MOST_EXACT_GPU_SLOTS) if judge.device.type == "cuda" else exact
        self._exact_slots = max(exact, SMALLEST_BATCH)
        slots = self._exact_slots if precision == "fp32" else max(slots, SMALLEST_BATCH)
        self.protocol = dataclasses.replace(protocol, precision=precision, batch_size=slots)
        self._slots = slots
        self._surrogate: oracles.Surrogate | None = None
        self._searchers: dict[Hashable, tuple[Searcher | None, Searcher]] = {}

    def reseed(self, seed: int) -> None:
        """Graphs do not depend on the seed."""
        self.protocol = dataclasses.replace(self.protocol, seed=seed)

    def doubts(self) -> list[str]:
        """Signs of gradient masking that show on a few images."""
        threat = Threat(self.protocol.eps, self.protocol.norm)
        with self.judge.sitting():
            return self._fitting(
                lambda: model_warnings(self.judge, threat, self._gradient_fault, self._exact_slots)
            )

    def run(
        self,
        names: Sequence[str],
        ledger: Ledger,
        on_progress: OnProgress,
        samples: int | None = None,
        planner: Callable[[str, Protocol, int], list[Plan]] = plans_for,
    ) -> Evaluation:
        """Score the first `samples`, or all, with the weights as they are now."""
        labels, classes = self.judge.labels[:samples], self.judge.classes
        result = Evaluation(
            {}, labels, self.protocol, titles={name: title_of(name, classes) for name in names}
        )
        used: dict[str, Record] = {}

        def report(name: str, stage: str, done: int, total: int, survivors: int, elsewhere: int = 0) -> None:
            # With several ranks, a stage is over only when all of them have been heard.
            if done < total or not self._ranks.joined:
                on_progress(Progress(name, stage, done, total, survivors + elsewhere, len(labels)))

        def count(name: str, stage: str, alive: np.ndarray) -> int:
            if self._ranks.joined:
                on_progress(Progress(name, stage, 1, 1, int(alive.sum()), len(labels)))
            return int(alive.sum())

        with self.judge.sitting(), ledger.saving():
            logits = self._clean_logits(labels, functools.partial(report, "clean", "clean"))
            clean = (margins(logits, labels) > 0).numpy()
            count("clean", "clean", clean)
            for name in names:
                alive, records, result.stages[name] = clean, [], []
                if name == REFERENCE:
                    own = self._own(clean)
                    told = functools.partial(report, name, name, elsewhere=int((clean & ~own).sum()))
                    records.append(self._fitting(functools.partial(self._run_reference, own, ledger, told)))
                    self._merge(records[0])
                    alive = clean & ~records[0].broken
                    result.stages[name].append(
                        Stage(name, APGD.steps, 1, target_count(classes), count(name, name, alive))
                    )
                for plan in [] if name == REFERENCE else planner(name, self.protocol, classes):
                    own = self._own(alive)
                    campaign = Campaign(plan, self.judge, ledger, logits, own, self.protocol.seed)
                    told = functools.partial(report, name, plan.name, elsewhere=int((alive & ~own).sum()))
                    if self.protocol.eps > 0:
                        self._fitting(functools.partial(self._attack, campaign, told))
                    self._merge(campaign.record)
                    ledger.checkpoint(now=True)
                    used[plan.label] = campaign.record
                    records.append(campaign.record)
                    alive = alive & ~campaign.record.broken
                    left = count(name, plan.name, alive)
                    stage = Stage(plan.name, plan.attack.steps, plan.restarts, plan.targets, left)
                    result.stages[name].append(stage)
                result.correct[name] = torch.from_numpy(alive.copy())
                if ledger.keeps_examples and name != "clean":
                    result.examples[name] = self._examples(alive, records)
        result.warnings.extend(attack_warnings(used))
        return dataclasses.replace(result, protocol=self.protocol)

    def _fitting(self, work: Callable[[], T]) -> T:
        """Do `work`, which takes up where it stopped, with half the slots whenever memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self._slots <= SMALLEST_BATCH:
                    raise
            # Only now has the traceback let go of the graphs and their memory.
            self._searchers, self._surrogate = {}, None
            gc.collect()
            self._slots, self._exact_slots = (
                max(n // 2, SMALLEST_BATCH) for n in (self._slots, self._exact_slots)
            )
            self.protocol = dataclasses.replace(self.protocol, batch_size=self._slots)
            logger.warning("Out of memory. Going on with %d samples at once.", self._slots)

    def _attack(self, campaign: Campaign, report: Report) -> None:
        campaign.run(*self._current_searchers(), report)

    def _own(self, alive: np.ndarray) -> np.ndarray:
        """This rank's even share of the samples that are still to be attacked."""
        return alive & (alive.cumsum() % self._ranks.world == self._ranks.rank)

    def _merge(self, record: Record) -> None:
        for other in self._ranks.each(record) if self._ranks.joined else ():
            record.merge(other)

    def _current_searchers(self) -> tuple[Searcher | None, Searcher]:
        """The fast and the exact one. New ones, after a change to the model that a graph would miss."""
        judge = self.judge
        key = describe(judge.model)
        if key not in self._searchers:
            oracle = (oracles.Gradientless if self._gradient_fault else Oracle)(judge.forward)
            if not self._gradient_fault:
                self._surrogate = oracles.surrogate(judge, DTYPES[self.protocol.precision], self._fuse)
            fast = Searcher(self._surrogate, judge, self._slots, self._captured) if self._surrogate else None
            self._searchers = {key: (fast, Searcher(oracle, judge, self._exact_slots, self._captured))}
        if self._surrogate:
            self._surrogate.refresh()
        return self._searchers[key]

    def _clean_logits(self, labels: Tensor, report: Report) -> Tensor:
        own = np.array_split(np.arange(len(labels)), self._ranks.world)[self._ranks.rank]

        def next_part() -> Tensor:
            return self.judge.logits(
                self.judge.images(own[done : done + self._exact_slots]), self._exact_slots
            )

        parts, done, survivors = [], 0, len(labels)
        while done < len(own):
            parts.append(logits := self._fitting(next_part))
            survivors -= int((~(margins(logits, labels[own[done : done + len(logits)]]) > 0)).sum())
            done += len(logits)
            report(done, len(own), survivors)
        return torch.cat([part for theirs in self._ranks.each(parts) for part in theirs])

    def _run_reference(self, alive: np.ndarray, ledger: Ledger, report: Report) -> Record:
        judge, threat = self.judge, Threat(self.protocol.eps, self.protocol.norm)
        record = ledger.record(" ".join([REFERENCE, *reference.describe().values()]), 1, len(alive))
        total, size = int(alive.sum()), min(_REFERENCE_BATCH, self._exact_slots)
        while threat.eps > 0:
            waiting = np.flatnonzero(alive & ~record.done[0])
            report(total - len(waiting), total, int((alive & ~record.broken).sum()))
            if not len(waiting):
                break
            samples = waiting[:size]
            x, y = judge.images(samples).contiguous(), judge.labels[samples]
            found = reference.attack(
                judge.model, x, y.to(x.device), threat, self.protocol.seed, judge.classes
            )
            found = found.detach().to(x)
            inside = lengths(found - x, threat.norm) <= threat.eps * (1 + 1e-4) + 1e-6
            if not (inside.all() and found.min() >= -1e-6 and found.max() <= 1 + 1e-6):
                raise FastcoreError("The AutoAttack package returned an image outside the ball or [0, 1].")
            wrong = ~(margins(judge.logits(found, size), y) > 0)
            broken = samples[wrong.numpy()]
            ledger.credit(record, np.zeros_like(broken), broken, found[wrong.to(x.device)])
            record.done[0, samples] = True
            ledger.checkpoint(now=True)
        return record

    def _examples(self, alive: np.ndarray, records: list[Record]) -> Examples:
        index = torch.from_numpy(np.flatnonzero(~alive))
        images = self.judge.x[index.to(self.judge.x.device)].to("cpu", self.judge.dtype).contiguous()
        # The first stage that broke a sample has the last word.
        found = {sample: image for record in reversed(records) for sample, image in record.examples.items()}
        for place, sample in enumerate(index.tolist()):
            if sample in found:
                images[place] = found[sample]
        return Examples(index, images)
