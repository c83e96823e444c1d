"""A traced model, run region by region, with its other nodes as they are."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastcore_at.engine.fusion.forward import Pass
from fastcore_at.engine.fusion.function import packed, run_region
from fastcore_at.engine.fusion.gradients import Deposits
from fastcore_at.engine.fusion.patterns import is_samplewise, module_of
from fastcore_at.engine.fusion.regions import Region, partition
from fastcore_at.engine.fusion.stages import Plan, Purpose
from fastcore_at.engine.fusion.tracing import Trace
from fastcore_at.engine.fusion.weights import Weights
from fastcore_at.kernels.network.library import channels_first
from fastcore_at.kernels.network.tiles import wide_type

Values = dict[fx.Node, Any]


class Program:
    def __init__(self, traced: Trace) -> None:
        self.traced = traced
        self.steps, self.unfused = partition(traced)
        self.regions = [step for step in self.steps if isinstance(step, Region)]
        self.layers: list[Any] = list(
            dict.fromkeys(layer for region in self.regions for layer in region.layers())
        )
        self.start = self.steps.index(self.regions[0]) if self.regions else len(self.steps)
        self.plans = functools.cache(lambda fold, fp8: {r: Plan(r, fold=fold, fp8=fp8) for r in self.regions})
        self.output = traced.graph.output_node()
        self.head = self._last_linear()
        self.features = traced.watched_output or (self.head.all_input_nodes[0] if self.head else None)
        # Not if they are made inside a module that is called whole.
        self.finds_features = (
            traced.watched_output is not None
            if traced.watches
            else self.head is not None or not _has_linear(traced.root)
        )
        self.joinable = self._is_joinable()
        # Unfused layers count: the program of another mode may fuse them.
        self.moves_statistics = any(
            isinstance(module, nn.BatchNorm2d) and module.training for module in traced.root.modules()
        )
        self.last_readers = {source: step for step in self.steps for source in _sources(step)}

    def _last_linear(self) -> fx.Node | None:
        """None too if the last one may be inside a module that is called whole."""
        for node in reversed(self.traced.graph.nodes):
            module = module_of(node, self.traced)
            if module is not None and _has_linear(module):
                return node if type(module) is nn.Linear else None
        return None

    def _is_joinable(self) -> bool:
        """Whether, from the first region on, batches can run as one without meeting."""
        before = set(self.steps[: self.start])
        return self.features not in before and all(
            (step is self.output or is_samplewise(step, self.traced))
            and before.isdisjoint(step.all_input_nodes)
            for step in self.steps[self.start :]
            if isinstance(step, fx.Node)
        )

    def has_parameters_of(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether the fused layers hold ordinary tensors of the type and device that the kernels expect."""
        tensors = (
            t for layer in self.layers for t in (*layer._parameters.values(), *layer._buffers.values())
        )
        return all(
            type(t) in (Tensor, nn.Parameter) and t.device == device and t.dtype in (dtype, torch.int64)
            for t in tensors
            if t is not None
        )

    def run(
        self, batches: Sequence[Tensor], weights: Weights, purpose: Purpose
    ) -> list[tuple[Any, Tensor | None]]:
        """The model's result and features for each batch, as if it were called on them in order."""
        alike = all(batch.shape == batches[0].shape for batch in batches)
        runs = [batches] if self.joinable and alike else [[batch] for batch in batches]
        return [result for joined in runs for result in _Execution(self, joined, weights, purpose).results()]


def _has_linear(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.Linear) for inner in module.modules())


def _sources(step: Region | fx.Node) -> list[fx.Node]:
    return step.inputs if isinstance(step, Region) else step.all_input_nodes


class _Execution:
    """One pass. The nodes before the first region run on each batch, and the rest on all of them joined."""

    def __init__(
        self, program: Program, batches: Sequence[Tensor], weights: Weights, purpose: Purpose
    ) -> None:
        self._program, self._batches, self._weights, self._purpose = program, batches, weights, purpose
        self._parameters = {layer: (layer.weight, layer.bias) for layer in program.layers}
        trainable = {
            id(p): p for pair in self._parameters.values() for p in pair if p is not None and p.requires_grad
        }
        self._token: Tensor | None = None
        self._deposits: Deposits | None = None
        if trainable and torch.is_grad_enabled() and not purpose.attack:
            self._token, self._deposits = weights.token(list(trainable.values()))
        self._plans = program.plans(self._deposits is None, purpose.fp8 and purpose.attack)
        # The plain model gives channels-last results only if it is given something in that layout.
        images = [batches[0], *(weight for weight, _ in self._parameters.values())]
        self._plain_is_contiguous = all(tensor.is_contiguous() for tensor in images)
        self._apart: list[Values] = [{} for _ in batches]
        self._joined: Values = self._apart[0] if len(batches) == 1 else {}

    def results(self) -> list[tuple[Any, Tensor | None]]:
        program, plans = self._program, self._plans.values()
        eval_norms = [norm for plan in plans for norm in plan.norms if norm not in plan.training]
        self._weights.prepare([wanted for plan in plans for wanted in plan.filters()], eval_norms)
        for batch, values in zip(self._batches, self._apart, strict=True):
            for node in program.steps[: program.start]:
                assert isinstance(node, fx.Node)
                values[node] = batch if node.op == "placeholder" else self._call(node, values)
        for step in program.steps[program.start :]:
            if isinstance(step, Region):
                self._joined.update(zip(step.outputs, self._region(step), strict=True))
            else:
                self._joined[step] = self._call(step, self._joined)
            for source in _sources(step):
                if program.last_readers[source] is step and source is not program.features:
                    self._joined.pop(source, None)
        if program.moves_statistics:
            self._weights.forget_statistics()
        result, features = self._joined[program.output], self._joined.get(program.features)  # type: ignore[arg-type]
        return list(zip(self._split(result), self._split(features), strict=True))

    def _split(self, value: Any) -> Sequence[Any]:
        count = len(self._batches)
        return [value] * count if count == 1 or value is None else value.chunk(count)

    def _call(self, node: fx.Node, values: Values) -> Any:
        program = self._program
        module = module_of(node, program.traced)
        # These may need the strides that the plain model would give them.
        is_custom = module is not None and not type(module).__module__.startswith("torch.nn")
        restride = self._plain_is_contiguous and (is_custom or node.op == "output" or node.target == "view")

        def read(source: fx.Node) -> Any:
            value = values[source]
            if restride and isinstance(value, Tensor) and value.ndim == 4 and value.stride(1) == 1:
                value = values[source] = value.contiguous()
            return value

        args: Any = _thawed(fx.node.map_arg(node.args, read))
        kwargs: Any = _thawed(fx.node.map_arg(node.kwargs, read))
        if node.op == "output":
            return args[0]
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(program.traced.root)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        if node.meta.get("norm_only"):
            return nn.BatchNorm2d.forward(module, *args, **kwargs)
        if node is program.head and self._purpose.wide_head and args:
            with torch.autocast("cuda" if args[0].is_cuda else "cpu", enabled=False):
                return module(args[0].to(module.weight.dtype))
        return (node.target if module is None else module)(*args, **kwargs)  # type: ignore[operator]

    def _region(self, region: Region) -> list[Tensor]:
        plan, dtype, groups = self._plans[region], self._purpose.dtype, len(self._batches)
        given = [
            [self._joined[n]] if n in self._joined else [values[n] for values in self._apart]
            for n in region.inputs
        ]
        shapes = None
        if all(
            self._is_fit(parts[0], plan.convolved_only(name))
            for name, parts in zip(plan.inputs, given, strict=True)
        ):
            sizes = [(sum(map(len, parts)), *parts[0].shape[2:], parts[0].shape[1]) for parts in given]
            shapes = plan.shapes(sizes, groups)
        if shapes is None:
            return self._unfused(region, given)
        is_head = (
            self._purpose.wide_head and self._program.head is not None and region is self._program.regions[-1]
        )
        run = Pass(
            plan,
            shapes,
            groups,
            dtype,
            wide_type(dtype) if is_head else dtype,
            self._weights.filters,
            self._weights.tables,
            self._deposits,
            self._parameters,
            once=self._purpose.attack,
        )
        outputs = run_region(run, self._token, [packed(parts, dtype) for parts in given])
        return [
            channels_first(out)
            if out.ndim == 4
            else out[:, :, None, None]
            if region.patterns[node].keeps_axes
            else out
            for node, out in zip(region.outputs, outputs, strict=True)
        ]

    def _is_fit(self, value: Any, convolved_only: bool) -> bool:
        """Autocast narrows what a convolution reads, but batch-norm and adds keep a wider type."""
        if type(value) is not Tensor or value.ndim != 4:
            return False
        dtype = self._purpose.dtype
        return value.dtype == dtype or (
            convolved_only and dtype.itemsize == 2 and value.dtype == torch.float32
        )

    def _unfused(self, region: Region, given: list[list[Any]]) -> list[Tensor]:
        results = []
        for inputs in zip(
            *(parts if len(parts) > 1 else self._split(parts[0]) for parts in given), strict=True
        ):
            # A part of a joined batch is a view, which autograd does not let a layer change in place.
            values = {
                n: x.clone() if n in self._joined and len(self._batches) > 1 else x
                for n, x in zip(region.inputs, inputs, strict=True)
            }
            for node in region.patterns:
                values[node] = self._call(node, values)
            results.append([values[node] for node in region.outputs])
        return results[0] if len(results) == 1 else [torch.cat(parts) for parts in zip(*results, strict=True)]


def _thawed(value: Any) -> Any:
    """fx hands out immutable lists and dicts."""
    if isinstance(value, list):
        return list(map(_thawed, value))
    if isinstance(value, dict):
        return {key: _thawed(item) for key, item in value.items()}
    return tuple(map(_thawed, value)) if type(value) is tuple else value
