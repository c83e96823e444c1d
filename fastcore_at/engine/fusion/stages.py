"""Plans a region's units as stages, each one operator forward, for one kind of pass."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from fastcore_at.engine.fusion.regions import Pool, Region, Term, Unit
from fastcore_at.kernels.network.convolution import suits_triton
from fastcore_at.kernels.network.library import output_shape
from fastcore_at.kernels.network.tiles import OCTET

FP8_VALUES, FP8_GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Purpose:
    """What a pass is for."""

    dtype: torch.dtype
    """That of its convolutions."""
    attack: bool = False
    """It is differentiated once, in its input alone."""
    fp8: bool = False
    wide_head: bool = False
    """The last pool and Linear run in fp32."""


@dataclass(frozen=True)
class Filter:
    """A convolution's weights, in the form that a stage wants."""

    conv: nn.Conv2d
    folded: nn.BatchNorm2d | None = None
    fp8: bool = False

    @property
    def geometry(self) -> list[int]:
        return [*self.conv.stride, *map(int, self.conv.padding), *self.conv.dilation, self.conv.groups]

    @property
    def depth(self) -> int:
        """Input channels a group. A stem's are padded."""
        depth = self.conv.weight.shape[1]
        return depth if self.conv.groups > 1 else -(-depth // OCTET) * OCTET

    def suits_fp8(self) -> bool:
        outputs, depth, *kernel_size = self.conv.weight.shape
        return suits_triton(tuple(kernel_size), self.geometry) and outputs % 16 == depth % 16 == 0


@dataclass
class Convolve:
    output: str
    source: str
    filter: Filter
    residual: str | None = None
    activation: str = ""
    measures: nn.BatchNorm2d | None = None
    """The train-mode layer whose statistics the epilogue takes."""


@dataclass
class Normalize:
    output: str
    terms: tuple[Term, ...]
    """None has a convolution."""
    activation: str = ""


Stage = Convolve | Normalize | Pool


def sources_of(stage: Stage) -> list[str]:
    if isinstance(stage, Normalize):
        return [term.source for term in stage.terms]
    residual = stage.residual if isinstance(stage, Convolve) else None
    return [stage.source] if residual is None else [stage.source, residual]


def layers_of(stage: Stage) -> list[nn.Module]:
    """The layers whose parameters get their gradients from this stage."""
    if isinstance(stage, Normalize):
        return [term.norm for term in stage.terms if term.norm is not None]
    layer = stage.filter.conv if isinstance(stage, Convolve) else stage.linear
    return [] if layer is None else [layer]


class Plan:
    """With `fold`, eval-mode batch-norm goes into the weights, which then cannot have gradients."""

    def __init__(self, region: Region, *, fold: bool, fp8: bool = False) -> None:
        self.region, self._fold = region, fold
        self.inputs = [node.name for node in region.inputs]
        self.outputs = [node.name for node in region.outputs]
        self.stages: dict[str, Stage] = {}
        for unit in region.units:
            self._add_unit(unit)
        self.readers: dict[str, list[Stage]] = defaultdict(list)
        for stage in self.stages.values():
            for source in sources_of(stage):
                self.readers[source].append(stage)
        self.norms = [layer for layer in region.layers() if isinstance(layer, nn.BatchNorm2d)]
        # Modes may change between a forward pass and its backward.
        self.training = {norm for norm in self.norms if norm.training}
        self.fp8_values = {name for name in self.stages if fp8 and self._suits_fp8(name)}
        for stage in self.stages.values():
            if isinstance(stage, Convolve) and stage.source in self.fp8_values:
                stage.filter = dataclasses.replace(stage.filter, fp8=True)

    def filters(self) -> list[Filter]:
        return [stage.filter for stage in self.stages.values() if isinstance(stage, Convolve)]

    def gradient_type(self, name: str, dtype: torch.dtype) -> torch.dtype:
        stage = self.stages.get(name)
        return FP8_GRADIENTS if isinstance(stage, Convolve) and stage.filter.fp8 else dtype

    def convolved_only(self, name: str) -> bool:
        return all(isinstance(stage, Convolve) and stage.residual != name for stage in self.readers[name])

    def shapes(self, inputs: list[Shape], groups: int) -> dict[str, Shape] | None:
        """Each value's (N, H, W, C). None if the plain layers would broadcast, or refuse these inputs."""
        shapes = dict(zip(self.inputs, inputs, strict=True))
        for stage in self.stages.values():
            shape, *others = (shapes[source] for source in sources_of(stage))
            if isinstance(stage, Convolve):
                conv = stage.filter.conv
                outputs, depth, *kernel_size = conv.weight.shape
                if shape[-1] != depth * conv.groups:
                    return None
                shape = output_shape(shape, (outputs, *kernel_size), stage.filter.geometry)
            elif isinstance(stage, Normalize):
                norms = [term.norm for term in stage.terms if term.norm is not None]
                single = shape[0] * shape[1] * shape[2] == groups
                if any(len(norm.weight) != shape[-1] or (single and norm in self.training) for norm in norms):
                    return None
            elif shape[-1] % OCTET or (
                stage.linear is not None and stage.linear.weight.shape[1] != shape[-1]
            ):
                return None
            if min(shape) < 1 or any(other != shape for other in others):
                return None
            shapes[stage.output] = shape
        return shapes

    def _add(self, stage: Stage) -> str:
        self.stages[stage.output] = stage
        return stage.output

    def _add_unit(self, unit: Unit | Pool) -> None:
        if isinstance(unit, Pool):
            self._add(unit)
            return
        # With no batch-norm left to apply, the unit ends in the epilogue of a convolution.
        last = next((term for term in unit.terms if term.conv is not None), None)
        if any(term.norm is not None and not self._folds(term) for term in unit.terms):
            last = None
        rest = [
            self._convolved(term, f"{unit.output}.{n}")
            for n, term in enumerate(unit.terms)
            if term is not last
        ]
        if last is not None and last.conv is not None:
            residual = rest[0].source if rest else None
            self._add(
                Convolve(unit.output, last.source, Filter(last.conv, last.norm), residual, unit.activation)
            )
            return
        for term in rest:
            producer = self.stages.get(term.source)
            is_free = isinstance(producer, Convolve) and not producer.activation and producer.measures is None
            if isinstance(producer, Convolve) and is_free and term.norm is not None and term.norm.training:
                producer.measures = term.norm
        self._add(Normalize(unit.output, tuple(rest), unit.activation))

    def _folds(self, term: Term) -> bool:
        if term.conv is None or term.norm is None:
            return False
        return self._fold and not term.norm.training and term.conv.bias is None

    def _convolved(self, term: Term, name: str) -> Term:
        """Give the term's convolution a stage of its own, and return what is left of the term."""
        if term.conv is None:
            return term
        folded, left = (term.norm, None) if self._folds(term) else (None, term.norm)
        return Term(self._add(Convolve(name, term.source, Filter(term.conv, folded))), norm=left)

    def _suits_fp8(self, name: str) -> bool:
        """Only normalised values are stored in e4m3: they fit its range without a scale."""
        stage, readers = self.stages[name], self.readers[name]
        if isinstance(stage, Pool):
            return False
        normalised = (
            stage.filter.folded is not None if isinstance(stage, Convolve) else bool(layers_of(stage))
        )
        convolving = [reader for reader in readers if isinstance(reader, Convolve) and reader.source == name]
        needs_precision = name in self.outputs or any(
            isinstance(reader, Pool)
            or (isinstance(reader, Normalize) and any(t.source == name and t.norm for t in reader.terms))
            for reader in readers
        )
        return (
            normalised
            and not needs_precision
            and bool(convolving)
            and all(r.filter.suits_fp8() for r in convolving)
        )
