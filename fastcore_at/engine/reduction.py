"""Adds up the ranks' gradients in buckets, each sent as soon as the backward pass has filled it."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fastcore_at.engine.fusion import gradients as fused
from fastcore_at.engine.fusion.overlap import Overlap
from fastcore_at.engine.ranks import Ranks
from fastcore_at.engine.weights import Flat
from fastcore_at.kernels.fallback import FastPathError

# Large enough to fill the links. Nothing hides the last bucket, so that one is small.
_BUCKET_BYTES, _LAST_BUCKET_BYTES = 2**24, 2**20


def plan_buckets(parameters: Mapping[str, Tensor]) -> list[list[str]]:
    """From the model's end to its start, as the backward pass goes."""
    buckets: list[list[str]] = []
    room = 0
    for name, parameter in parameters.items():
        if room <= 0:
            room = _BUCKET_BYTES if buckets else _LAST_BUCKET_BYTES
            buckets.append([])
        buckets[-1].append(name)
        room -= parameter.nbytes
    return buckets[::-1]


class Reduction:
    """For one program. Every rank sends every bucket once, in one order, whichever kernels it runs.

    A parameter gets a gradient from each pass that used it. If the program `repeats` itself, as a captured
    one must, its first run counts these, and later runs know when a bucket is full.
    """

    def __init__(self, ranks: Ranks, parameters: Mapping[str, Tensor], into: Flat, repeats: bool) -> None:
        self._ranks, self._parameters, self._into, self.repeats = ranks, parameters, into, repeats
        self._buckets = plan_buckets(parameters)
        self._has_gaps = list(parameters) != list(into.views)[: len(parameters)]
        self._expected: Counter[str] | None = None
        self._is_agreed = False
        self.stepped: list[str] = []
        """The parameters that got a gradient on any rank."""

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Round one backward pass. Afterwards the flat buffer holds the sums."""
        self._expected = self._expected if self.repeats else None
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        self._arrived: Counter[str] = Counter()
        self._overlaps: set[Overlap] = set()
        self._sent: list[Callable[[], None]] = []
        if self._expected is None or len(self._expected) < len(self._parameters) or self._has_gaps:
            self._into.values.zero_()
        with contextlib.ExitStack() as hooks:
            for name, parameter in self._parameters.items():
                # A hook of the user's own must see the whole gradient, which only autograd hands it.
                if not parameter._backward_hooks:
                    hooks.enter_context(fused.diverted(parameter, functools.partial(self._receive, name)))
                hooks.enter_context(parameter.register_hook(functools.partial(self._hook, name)))
            yield
        while len(self._sent) < len(self._buckets):
            self._send()
        for finish in self._sent:
            finish()
        if self._expected is None:
            self._expected, self._is_agreed = self._arrived, False
        elif self._arrived != self._expected:
            raise FastPathError("the step uses other parameters from call to call")
        if not self._is_agreed:
            anywhere = self._ranks.most(*(self._arrived[name] for name in self._parameters))
            self.stepped = [name for name, count in zip(self._parameters, anywhere, strict=True) if count]
            # A proof's first runs are made apart.
            self._is_agreed = self._ranks.joined

    def _hook(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._receive(name, [gradient])

    def _receive(self, name: str, parts: Sequence[Tensor], overlap: Overlap | None = None) -> None:
        self._parts[name] += parts
        self._arrived[name] += 1
        self._overlaps |= {overlap} if overlap else set()
        while (expected := self._expected) is not None and len(self._sent) < len(self._buckets):
            if any(self._arrived[each] < expected[each] for each in self._buckets[len(self._sent)]):
                break
            self._send()

    @torch.no_grad()
    def _send(self) -> None:
        names = self._buckets[len(self._sent)]
        for overlap in self._overlaps:
            overlap.join()
        parts = {place: self._parts.pop(name) for place, name in enumerate(names) if name in self._parts}
        totals = fused.Deposits([self._parameters[name] for name in names]).totals(parts)
        self._into.fill({names[place]: total for place, total in totals.items()})
        self._sent.append(self._ranks.start_adding_up(self._into.stretch(names[0], names[-1])))
