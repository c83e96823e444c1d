"""Low-precision, folded and FP8 weights, made once for a stretch in which the parameters do not change."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastcore_at.engine.fusion.gradients import Deposits, token_for
from fastcore_at.engine.fusion.stages import FP8_VALUES, Filter
from fastcore_at.kernels.network.library import channels_last
from fastcore_at.kernels.network.statistics import SCALE, SHIFT
from fastcore_at.kernels.network.weights import prepare_weights, running_tables


@dataclass(frozen=True)
class Prepared:
    """A filter's weight and scale for each direction. Only FP8 has scales."""

    forward: tuple[Tensor, Tensor | None]
    backward: tuple[Tensor, Tensor | None]
    bias: Tensor | None


class Weights:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.tables: dict[nn.BatchNorm2d, Tensor] = {}
        self.filters: dict[Filter, Prepared] = {}
        self._tokens: dict[tuple[int, ...], tuple[Tensor, Deposits]] = {}

    @torch.no_grad()
    def prepare(self, filters: Iterable[Filter], eval_norms: Iterable[nn.BatchNorm2d]) -> None:
        """Make those that are missing, all layers together."""
        if norms := [norm for norm in eval_norms if norm not in self.tables]:
            fields = ("running_mean", "running_var", "weight", "bias", "eps")
            tables = running_tables(*([getattr(norm, field) for norm in norms] for field in fields))
            self.tables.update(zip(norms, tables, strict=True))
        missing = [wanted for wanted in dict.fromkeys(filters) if wanted not in self.filters]
        plain = dict.fromkeys(Filter(wanted.conv, wanted.folded) for wanted in missing)
        for folds in (False, True):
            if batch := [f for f in plain if f not in self.filters and (f.folded is not None) == folds]:
                self._cast(batch)
        if batch := [wanted for wanted in missing if wanted.fp8]:
            self._quantise(batch)

    def forget_statistics(self) -> None:
        """Call after a pass that moved the running statistics."""
        self.tables = {}
        self.filters = {key: prepared for key, prepared in self.filters.items() if key.folded is None}

    def token(self, parameters: list[Tensor]) -> tuple[Tensor, Deposits]:
        key = tuple(map(id, parameters))
        if key not in self._tokens:
            deposits = Deposits(parameters)
            self._tokens[key] = token_for(deposits), deposits
        return self._tokens[key]

    def join(self) -> None:
        """A finished backward pass has joined its second stream. One that failed has not."""
        for _, deposits in self._tokens.values():
            deposits.overlap.join()

    def _cast(self, filters: list[Filter]) -> None:
        factors = [self.tables[f.folded][0, SCALE] for f in filters if f.folded is not None]
        sources = [channels_last(f.conv.weight) for f in filters]
        weights = prepare_weights(sources, factors, [f.depth for f in filters], self._dtype, False)
        biases = [f.conv.bias if f.folded is None else self.tables[f.folded][0, SHIFT] for f in filters]
        for key, weight, bias in zip(filters, weights, biases, strict=True):
            self.filters[key] = Prepared((weight, None), (weight, None), bias)

    def _quantise(self, filters: list[Filter]) -> None:
        plain = [self.filters[Filter(f.conv, f.folded)] for f in filters]
        sources = [prepared.forward[0] for prepared in plain]
        # The data gradient sums over output channels, and FP8 needs the summed axis last in memory.
        sources += [source.transpose(0, 3) for source in sources]
        results = prepare_weights(sources, [], [source.shape[-1] for source in sources], FP8_VALUES, True)
        pairs = list(zip(results[: len(sources)], results[len(sources) :], strict=True))
        for key, prepared, forward, (weight, scale) in zip(
            filters, plain, pairs, pairs[len(plain) :], strict=False
        ):
            self.filters[key] = Prepared(forward, (weight.transpose(0, 3), scale), prepared.bias)
