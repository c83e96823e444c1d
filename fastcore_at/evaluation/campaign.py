"""One attack over many samples: hands out its runs to the slots, and has the judge confirm what they find."""

import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastcore_at.attacks.draws import sample_keys
from fastcore_at.attacks.losses import margins, ranked_targets
from fastcore_at.attacks.search import Slots, choose
from fastcore_at.errors import is_out_of_memory
from fastcore_at.evaluation.judge import Judge
from fastcore_at.evaluation.ledger import Ledger
from fastcore_at.evaluation.oracles import Surrogate
from fastcore_at.evaluation.pool import IDLE, Pool, Searcher
from fastcore_at.evaluation.suites import Plan
from fastcore_at.kernels.fallback import abandon

Report = Callable[[int, int, int], None]
"""Takes the work done, the work in all, and the survivors."""


class Campaign:
    """Attacks the samples that are `alive`. `clean` holds the logits of all, on the CPU."""

    def __init__(
        self, plan: Plan, judge: Judge, ledger: Ledger, clean: Tensor, alive: np.ndarray, seed: int
    ) -> None:
        self._plan, self._judge, self._ledger, self._alive, self._seed = plan, judge, ledger, alive, seed
        self.record = ledger.record(plan.label, plan.runs, len(alive))
        self._labels = judge.labels[: len(alive)]
        self._targets = None
        if plan.targets:
            ranked = ranked_targets(clean, self._labels, plan.targets)
            # No attack reaches a class that is masked with -inf, so the likeliest gets its runs.
            self._targets = ranked.where(clean.gather(1, ranked) > -torch.inf, ranked[:, :1])
        lowest, highest = clean.nan_to_num(0, 0, 0).aminmax(dim=1)
        self._spreads = (highest - lowest).clamp_min((highest - lowest).median()).numpy()

    def run(self, fast: Searcher | None, exact: Searcher, report: Report) -> None:
        if fast is not None:
            self._search(fast, exact.capacity, report)
        self._search(exact, exact.capacity, report)

    def _search(self, searcher: Searcher, judged_at_once: int, report: Report) -> None:
        record, attack = self.record, self._plan.attack
        pool, fast = Pool(searcher, attack), isinstance(searcher.oracle, Surrogate)
        alive = np.flatnonzero(self._alive)
        total = len(alive) * self._plan.runs * attack.iterations
        runs_left = int(record.open_runs(alive).sum())
        # Run by run over all samples, so that few runs start that a success will make needless.
        queue = np.flatnonzero(np.tile(self._alive, self._plan.runs))
        while True:
            busy = pool.busy
            pool.jobs[busy[~self._is_due(pool.jobs[busy], fast)]] = IDLE
            busy = pool.busy
            left = runs_left * attack.iterations - int(pool.ages[busy].sum())
            report(total - left, total, int(np.count_nonzero(self._alive & ~record.broken)))
            self._ledger.checkpoint()

            jobs, queue = self._take(queue, searcher.capacity - len(busy), fast)
            if not len(jobs) and not len(busy):
                return
            pool.refill(jobs, self._begin(jobs) if len(jobs) else None)
            try:
                lowest, unsound = pool.advance()
            except RuntimeError as error:
                if not fast or is_out_of_memory(error):
                    raise
                abandon("the faster view of the model for the search", error)
                return
            seen = np.unique(pool.jobs[pool.busy] % len(self._alive))
            runs_left -= int(record.open_runs(seen).sum())
            self._look(pool, lowest, unsound, searcher, judged_at_once)
            runs_left += int(record.open_runs(seen).sum())

    def _is_due(self, jobs: np.ndarray, fast: bool) -> np.ndarray:
        """A job that is not due never becomes so again in the same search."""
        runs, samples = np.divmod(jobs, len(self._alive))
        return self.record.is_open(runs, samples) & ~(self.record.doubted[samples] & fast)

    def _take(self, queue: np.ndarray, count: int, fast: bool) -> tuple[np.ndarray, np.ndarray]:
        """The first `count` jobs that are due, and the queue behind them."""
        jobs = queue[:0]
        while len(jobs) < count and len(queue):
            front, queue = np.split(queue, [count - len(jobs)])
            jobs = np.concatenate((jobs, front[self._is_due(front, fast)]))
        return jobs, queue

    def _begin(self, jobs: np.ndarray) -> Slots:
        plan, device = self._plan, self._judge.device
        runs, samples = map(torch.from_numpy, np.divmod(jobs, len(self._alive)))
        ranks, restarts = runs // plan.restarts, runs % plan.restarts
        keys = sample_keys(self._seed, samples, zlib.crc32(plan.name.encode()), ranks, restarts)
        labels = self._labels[samples]
        targets = labels if self._targets is None else self._targets[samples, ranks]
        x = self._judge.images(samples.numpy())
        keys, labels, targets, repeating = torch.stack((keys, labels, targets, restarts)).to(device)
        start = plan.attack.start(x, keys)
        if restarts.any():
            choose(repeating > 0, plan.attack.restart(x, keys), start := start.clone())
        return plan.attack.begin(x, labels, keys, targets, start)

    def _look(
        self, pool: Pool, lowest: np.ndarray, unsound: np.ndarray, searcher: Searcher, judged_at_once: int
    ) -> None:
        record, busy = self.record, pool.busy
        lowest, unsound, over = lowest[busy], unsound[busy], pool.ages[busy] >= self._plan.attack.iterations
        runs, samples = np.divmod(pool.jobs[busy], len(self._alive))
        asked, slack, closest = lowest <= 0, None, 0.0
        if isinstance(searcher.oracle, Surrogate):
            slack, closest = searcher.oracle.tolerance * self._spreads[samples], searcher.oracle.closest
            # A near miss may be a success in full precision. Each sample's first run is checked anyway.
            asked |= over & (lowest < np.inf) & ((lowest < slack) | (runs == 0))
        if asked.any():
            witnesses = pool.take_witnesses(busy[asked])
            logits = self._judge.logits(witnesses, judged_at_once)
            margin = margins(logits, self._labels[samples[asked]]).numpy()
            wrong = ~(margin > 0)
            found = witnesses[torch.from_numpy(np.flatnonzero(wrong)).to(witnesses.device)]
            self._ledger.credit(record, runs[asked][wrong], samples[asked][wrong], found)
            if slack is not None:
                with np.errstate(invalid="ignore"):
                    unsound[asked] |= ~(np.abs(margin - lowest[asked]) <= slack[asked])
                unsound[asked] |= over[asked] & (margin < closest * self._spreads[samples[asked]])

        if slack is None:
            record.blind[samples[unsound]] = True
        else:
            # Overflow, underflow, a false margin or too near a miss: this proves nothing, so it is redone.
            doubted = samples[unsound & ~record.broken[samples]]
            record.doubted[doubted], record.done[:, doubted] = True, False
            over &= ~record.doubted[samples]
        record.done[runs[over], samples[over]] = True
