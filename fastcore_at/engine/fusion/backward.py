"""A region's backward pass. Whichever kernel adds the last share to a gradient also finishes it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from fastcore_at.engine.fusion.forward import Pass, Tape
from fastcore_at.engine.fusion.regions import Pool
from fastcore_at.engine.fusion.stages import Convolve, Normalize, sources_of
from fastcore_at.kernels.network.convolution import convolve_backward
from fastcore_at.kernels.network.finish import finish_gradient
from fastcore_at.kernels.network.library import weight_gradient
from fastcore_at.kernels.network.normalize_backward import normalize_backward, normalize_backward_pair
from fastcore_at.kernels.network.tiles import wide_type

_NO_FINISHING = (None,) * 5
# Where the largest incoming gradient is put in e5m2's range, with 11 binades above it and 20 below.
_FP8_PEAK = 16.0


class Backward:
    """`inputs` names those whose gradients are wanted, and `weights` says whether the parameters' are."""

    def __init__(self, run: Pass, tape: Tape, inputs: set[str], weights: bool) -> None:
        self._run, self._tape, self._inputs = run, tape, inputs
        self._deposits = run.deposits if weights else None
        self._differentiated = run.differentiated(inputs, weights)
        self._shares: dict[str, list[Tensor]] = defaultdict(list)
        self._finished: dict[str, tuple[Tensor, Tensor | None]] = {}
        self._awaited = Counter({name: len(readers) for name, readers in run.plan.readers.items()})

    def input_gradients(self, gradients: dict[str, Tensor]) -> list[Tensor | None]:
        """`gradients` are the outputs'. Only pooled features that a Linear reads may be missing."""
        plan = self._run.plan
        scale = _fp8_scale(gradients.values(), per_sample=not plan.training) if plan.fp8_values else None
        for name, gradient in gradients.items():
            self._shares[name].append((gradient if scale is None else _scaled(gradient, scale)).contiguous())
        for stage in reversed(plan.stages.values()):
            if isinstance(stage, Pool):
                self._pool(stage)
            elif stage.output not in self._differentiated:
                continue
            elif isinstance(stage, Convolve):
                self._convolve(stage, self._finish(stage.output)[0])
            else:
                self._normalize(stage, *self._finish(stage.output))
            self._tape.pop(("gate", stage.output), None)
            for source in sources_of(stage):
                if plan.readers[source][0] is stage:
                    self._tape.pop(("value", source), None)
        results = [self._finish(name)[0] if name in self._inputs else None for name in plan.inputs]
        return [g if g is None or scale is None else _scaled(g, scale.reciprocal()) for g in results]

    def _pool(self, stage: Pool) -> None:
        shares = self._shares.pop(stage.output, [])
        if stage.linear is not None and stage.logits in self._differentiated:
            weight = self._tape["weight", stage.linear]
            gradient = self._shares.pop(stage.logits)[0].to(weight.dtype)
            if self._deposits is not None and self._run.learns(stage.linear):
                features = self._tape["value", stage.output].to(weight.dtype)
                for parameter, total in zip(
                    self._run.parameters[stage.linear], (gradient.T @ features, gradient.sum(0)), strict=True
                ):
                    self._deposits.add(parameter, total)
            shares = [
                torch.addmm(shares[0].to(weight.dtype), gradient, weight) if shares else gradient @ weight
            ]
        if stage.output in self._differentiated:
            self._share(stage.source, shares[0])

    def _convolve(self, stage: Convolve, gradient: Tensor) -> None:
        if stage.residual is not None:
            self._share(stage.residual, gradient)
        self._deposit_filter(stage, gradient)
        name = stage.source
        if name not in self._differentiated:
            return
        is_last = self._awaited[name] == 1
        out, sums = convolve_backward(
            gradient,
            *self._run.filters[stage.filter].backward,
            stage.filter.geometry,
            *self._run.shapes[name][1:3],
            self._added(name, self._shares.pop(name, [])),
            *(self._finishing(name) if is_last else _NO_FINISHING),
            self._type_of(name) if is_last else self._run.dtype,
        )
        if is_last:
            self._finished[name] = out, sums
        else:
            self._share(name, out)

    def _deposit_filter(self, stage: Convolve, gradient: Tensor) -> None:
        if self._deposits is None:
            return
        weight, bias = self._run.parameters[stage.filter.conv]
        if self._deposits.wants(weight):
            compute = functools.partial(weight_gradient, geometry=stage.filter.geometry)
            operands = (
                gradient,
                self._tape["value", stage.source],
                self._run.filters[stage.filter].forward[0],
            )
            self._deposits.add(weight, self._deposits.overlap.run(compute, *operands)[:, : weight.shape[1]])
        if self._deposits.wants(bias):
            self._deposits.add(bias, gradient.sum((0, 1, 2), dtype=wide_type(gradient.dtype)))

    def _normalize(self, stage: Normalize, gradient: Tensor, sums: Tensor | None) -> None:
        summed = self._run.summed_terms(stage, self._deposits is not None)
        if self._deposits is not None and sums is not None:
            for row, layer in enumerate(filter(None, (term.norm for term in summed)), 1):
                gamma, beta = self._run.parameters[layer]
                self._deposits.add(gamma, *sums[:, row])
                self._deposits.add(beta, *sums[:, 0])
        if self._is_pair(stage):
            operands = self._finishing(stage.output)[1:]
            pair = normalize_backward_pair(gradient, sums, *operands, self._type_of(stage.terms[0].source))
            for term, share in zip(stage.terms, pair, strict=True):
                self._share(term.source, share)
            return
        for term in stage.terms:
            name, norm, share = term.source, term.norm, gradient
            if norm is not None and name in self._differentiated:
                trains = norm in self._run.plan.training
                x, row = (self._tape["value", name], summed.index(term) + 1) if trains else (None, 0)
                addend = self._added(name, self._shares.pop(name, []))
                dtype = self._type_of(name) if self._awaited[name] == 1 else self._run.dtype
                table = self._tape["table", norm]
                share = normalize_backward(gradient, table, x, sums if trains else None, addend, row, dtype)
            self._share(name, share)

    def _is_pair(self, stage: Normalize) -> bool:
        """Whether it adds two train-mode batch-norms, and is the only reader of what they normalise."""
        plan, names = self._run.plan, sources_of(stage)
        return (
            sum(term.norm in plan.training for term in stage.terms) == 2
            and all(
                n in self._differentiated and len(plan.readers[n]) == 1 and n not in plan.outputs
                for n in names
            )
            and self._type_of(names[0]) == self._type_of(names[1])
        )

    def _share(self, name: str, gradient: Tensor) -> None:
        self._awaited[name] -= 1
        if name in self._differentiated:
            self._shares[name].append(gradient)

    def _type_of(self, name: str) -> torch.dtype:
        return self._run.plan.gradient_type(name, self._run.dtype)

    def _finishing(self, name: str) -> tuple[Tensor | None, ...]:
        """The gate, inputs and tables of the stage that made `name`."""
        operands: list[Tensor | None] = [self._tape.get(("gate", name))]
        for term in self._run.summed_terms(self._run.plan.stages.get(name), self._deposits is not None):
            operands += self._tape["value", term.source], self._tape["table", term.norm]
        return (*operands, *_NO_FINISHING[len(operands) :])

    def _added(self, name: str, shares: list[Tensor]) -> Tensor | None:
        """One addend for an epilogue. Seldom is there more than one share, or a pooled one, to launch for."""
        total, size = None, self._run.shapes[name][1:3]
        for share in shares:
            if total is None and share.ndim == 4:
                total = share
            else:
                total, _ = finish_gradient(share, *size, total, *_NO_FINISHING, self._run.dtype)
        return total

    def _finish(self, name: str) -> tuple[Tensor, Tensor | None]:
        """The gradient before the activation of the stage that made `name`, and its batch-norm sums."""
        if name in self._finished:
            return self._finished.pop(name)
        *others, share = sorted(self._shares.pop(name), key=lambda share: -share.ndim)
        finishing, dtype = (self._added(name, others), *self._finishing(name)), self._type_of(name)
        if share.ndim == 4 and share.dtype == dtype and all(operand is None for operand in finishing):
            return share, None
        return finish_gradient(share, *self._run.shapes[name][1:3], *finishing, dtype)


def _fp8_scale(gradients: Iterable[Tensor], per_sample: bool) -> Tensor:
    """Backward is linear, so one scale serves all layers. Only batch statistics mix the samples."""
    axes = 1 if per_sample else (0, 1)
    peaks = (
        torch.linalg.vector_norm(g.flatten(1), torch.inf, axes, dtype=wide_type(g.dtype)) for g in gradients
    )
    return _FP8_PEAK / functools.reduce(torch.maximum, peaks).clamp_min(1e-30)


def _scaled(gradient: Tensor, scale: Tensor) -> Tensor:
    return (gradient * scale.view(-1, *[1] * (gradient.ndim - 1))).to(gradient.dtype)
