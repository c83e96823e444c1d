"""The backward pass of a region when that pass is itself to be differentiated.

The kernels' references are ordinary PyTorch, so the region runs again on them, under autograd.
"""

import torch
from torch import Tensor, nn

from fastcore_at.engine.fusion.forward import Pass
from fastcore_at.engine.fusion.regions import Pool, Term, Unit
from fastcore_at.engine.fusion.stages import Filter
from fastcore_at.kernels.network.convolution import convolve
from fastcore_at.kernels.network.head import classify
from fastcore_at.kernels.network.library import channels_last
from fastcore_at.kernels.network.normalize import normalize
from fastcore_at.kernels.network.statistics import INVERSE_STD, MEAN, table_of
from fastcore_at.kernels.network.tiles import by_group
from fastcore_at.kernels.network.weights import prepare_weights


class _Recomputation:
    def __init__(self, run: Pass, inputs: list[Tensor]) -> None:
        self._run = run
        # Fresh aliases stop autograd at the region's edge.
        self.values = {name: x.view_as(x) for name, x in zip(run.plan.inputs, inputs, strict=True)}
        self.aliases: list[tuple[Tensor, Tensor]] = []
        for unit in run.plan.region.units:
            self.values[unit.output] = self._pool(unit) if isinstance(unit, Pool) else self._unit(unit)

    def _parameters(self, layer: nn.Module) -> tuple[Tensor, Tensor]:
        aliases: list = []
        for parameter in self._run.parameters[layer]:
            aliases.append(None if parameter is None else parameter.view_as(parameter))
            if parameter is not None:
                self.aliases.append((parameter, aliases[-1]))
        return aliases[0], aliases[1]

    def _pool(self, pool: Pool) -> Tensor:
        x, dtype = self.values[pool.source], self._run.pool_dtype
        if pool.linear is None:
            return x.mean((1, 2), dtype=dtype)
        features, self.values[pool.logits] = classify.reference(x, *self._parameters(pool.linear), dtype)
        return features

    def _unit(self, unit: Unit) -> Tensor:
        first, other, *_ = *map(self._term, unit.terms), (None, None)
        return normalize.reference(*first, *other, unit.activation, False, self._run.dtype)[0]

    def _term(self, term: Term) -> tuple[Tensor, Tensor | None]:
        run, x = self._run, self.values[term.source]
        if term.conv is not None:
            (weight, bias), form = self._parameters(term.conv), Filter(term.conv)
            (weight,) = prepare_weights.reference([channels_last(weight)], [], [form.depth], run.dtype, False)
            x, _ = convolve.reference(x, weight, None, form.geometry, bias, None, "", False, run.dtype)
        if term.norm is None:
            return x, None
        if term.norm in run.plan.training:
            variance, mean = torch.var_mean(by_group(x, run.groups), 1, correction=0)
            return x, table_of(mean, variance, *self._parameters(term.norm), term.norm.eps)
        # The running statistics may have moved since the forward pass. Its table has not.
        table = run.running_tables[term.norm]
        return x, table_of(table[:, MEAN], table[:, INVERSE_STD] ** -2, *self._parameters(term.norm), 0.0)


def differentiable_backward(
    run: Pass, inputs: list[Tensor], gradients: dict[str, Tensor], wanted: set[str], weights: bool
) -> list[Tensor | None]:
    again, deposits = _Recomputation(run, inputs), run.deposits if weights else None
    names = [name for name in run.plan.inputs if name in wanted]
    learning = [pair for pair in again.aliases if deposits is not None and deposits.wants(pair[0])]
    outputs = ((again.values[name], gradient) for name, gradient in gradients.items())
    ends, seeds = zip(*(pair for pair in outputs if pair[0].requires_grad), strict=True)
    targets = [*(again.values[name] for name in names), *(alias for _, alias in learning)]
    results = torch.autograd.grad(ends, targets, seeds, create_graph=True) if targets else ()
    if deposits is not None:
        for (parameter, _), gradient in zip(learning, results[len(names) :], strict=True):
            deposits.add(parameter, gradient)
    return list(map(dict(zip(names, results, strict=False)).get, run.plan.inputs))
