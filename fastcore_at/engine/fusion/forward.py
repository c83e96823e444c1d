"""A region's forward pass, stage by stage, and what it leaves for the backward pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at.engine.fusion.gradients import Deposits
from fastcore_at.engine.fusion.regions import Pool, Term
from fastcore_at.engine.fusion.stages import (
    FP8_VALUES,
    Convolve,
    Filter,
    Normalize,
    Plan,
    Shape,
    Stage,
    layers_of,
    sources_of,
)
from fastcore_at.engine.fusion.weights import Prepared
from fastcore_at.kernels.network.convolution import convolve, convolve_and_measure
from fastcore_at.kernels.network.head import classify
from fastcore_at.kernels.network.normalize import normalize
from fastcore_at.kernels.network.statistics import measure
from fastcore_at.kernels.network.tiles import present

Tape = dict[tuple[str, Any], Tensor]
"""Keyed by ("value", name), ("gate", name), ("table", layer) or ("weight", layer)."""


@dataclass(frozen=True)
class Pass:
    """All that is fixed about one run of a region."""

    plan: Plan
    shapes: dict[str, Shape]
    groups: int
    dtype: torch.dtype
    pool_dtype: torch.dtype
    filters: dict[Filter, Prepared]
    running_tables: dict[nn.BatchNorm2d, Tensor]
    deposits: Deposits | None
    """None if no parameter gets a gradient."""
    parameters: dict[nn.Module, tuple[Tensor, Tensor | None]]
    """Each layer's weight and bias, as they were at the forward pass."""
    once: bool
    """It will not be differentiated twice."""

    def learns(self, layer: nn.Module) -> bool:
        return self.deposits is not None and any(map(self.deposits.wants, self.parameters[layer]))

    def differentiated(self, inputs: set[str], weights: bool) -> set[str]:
        """The values through which a gradient flows on its way to `inputs`, and perhaps to the weights."""
        values = set(inputs)
        for stage in self.plan.stages.values():
            flows = not values.isdisjoint(sources_of(stage))
            learns = weights and any(map(self.learns, layers_of(stage)))
            if flows or (learns and not isinstance(stage, Pool)):
                values.add(stage.output)
            if isinstance(stage, Pool) and stage.logits and (flows or learns):
                values.add(stage.logits)
        return values

    def summed_terms(self, stage: Stage | None, weights: bool) -> list[Term]:
        """The terms whose backward needs batch-norm's sums."""
        terms = stage.terms if isinstance(stage, Normalize) else ()
        return [
            t for t in terms if t.norm and (t.norm in self.plan.training or (weights and self.learns(t.norm)))
        ]


class Forward:
    def __init__(self, run: Pass, inputs: list[Tensor], differentiated: set[str]) -> None:
        self._run, self._differentiated = run, differentiated
        self._values = dict(zip(run.plan.inputs, inputs, strict=True))
        self._tables: dict[nn.BatchNorm2d, Tensor] = {}
        self.tape: Tape = {}

    def outputs(self) -> list[Tensor]:
        plan = self._run.plan
        for stage in plan.stages.values():
            self._values[stage.output] = self._stage(stage)
            for source in set(sources_of(stage)):
                if plan.readers[source][-1] is stage and source not in plan.outputs:
                    del self._values[source]
        return [self._values[name] for name in plan.outputs]

    def _stage(self, stage: Stage) -> Tensor:
        if isinstance(stage, Pool):
            return self._pool(stage)
        dtype = FP8_VALUES if stage.output in self._run.plan.fp8_values else self._run.dtype
        epilogue = (stage.activation, stage.output in self._differentiated, dtype)
        out, gate = (
            self._convolve(stage, epilogue)
            if isinstance(stage, Convolve)
            else self._normalize(stage, epilogue)
        )
        if gate is not None:
            self.tape["gate", stage.output] = gate
        return out

    def _keep(self, name: str) -> None:
        self.tape["value", name] = self._values[name]

    def _pool(self, stage: Pool) -> Tensor:
        x, dtype = self._values[stage.source], self._run.pool_dtype
        if stage.linear is None:
            return x.mean((1, 2), dtype=dtype)
        weight, bias = self._run.parameters[stage.linear]
        features, self._values[stage.logits] = classify(x, weight, bias, dtype)
        self.tape["weight", stage.linear] = weight
        if self._run.learns(stage.linear):
            self.tape["value", stage.output] = features
        return features

    def _convolve(self, stage: Convolve, epilogue: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
        prepared = self._run.filters[stage.filter]
        if self._run.learns(stage.filter.conv):
            self._keep(stage.source)
        residual = None if stage.residual is None else self._values[stage.residual]
        operands = (
            self._values[stage.source],
            *prepared.forward,
            stage.filter.geometry,
            prepared.bias,
            residual,
        )
        if stage.measures is None:
            out, gate = convolve(*operands, *epilogue)
            return out, present(gate)
        out, self._tables[stage.measures] = convolve_and_measure(
            *operands, epilogue[-1], *self._measuring(stage.measures)
        )
        return out, None

    def _normalize(self, stage: Normalize, epilogue: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
        operands: list[Tensor | None] = [None] * 4
        for position, term in enumerate(stage.terms):
            x = self._values[term.source]
            operands[2 * position : 2 * position + 2] = (
                x,
                None if term.norm is None else self._table(term.norm, x),
            )
        if stage.output in self._differentiated:
            for term in self._run.summed_terms(stage, weights=True):
                self._keep(term.source)
        out, gate = normalize(*operands, *epilogue)
        return out, present(gate)

    def _table(self, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
        if norm not in self._run.plan.training:
            table = self._run.running_tables[norm].expand(self._run.groups, -1, -1).contiguous()
        elif norm in self._tables:
            table = self._tables[norm]
        else:
            table = measure(x, *self._measuring(norm))
        self.tape["table", norm] = table
        return table

    def _measuring(self, norm: nn.BatchNorm2d) -> tuple[Any, ...]:
        running = (norm.running_mean, norm.running_var, norm.num_batches_tracked)
        return self._run.groups, norm.weight, norm.bias, *running, norm.momentum, norm.eps
