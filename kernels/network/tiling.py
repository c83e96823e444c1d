"""The few ways of tiling a convolution that are worth timing, and the launch that each one makes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.network.gemm import DEEPEST
from fastcore_at.kernels.network.tiles import OCTET

_H100_PROCESSORS = 132


def generation(device: torch.device) -> int:
    """The major compute capability. Rehearsals and the interpreter stand in for an H100."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9


@dataclass(frozen=True)
class Tiling:
    descriptors: bool
    pixels: int
    channels: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        loads = "descriptors" if self.descriptors else "pointers"
        return f"{loads} {self.pixels}x{self.channels}x{self.depth}, {self.warps} warps, {self.stages} stages"

    def options(self) -> dict[str, Any]:
        blocks = {"PIXELS": self.pixels, "CHANNELS": self.channels, "DEPTH": self.depth}
        return {"DESCRIPTORS": self.descriptors, **blocks, "num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class Product:
    """One convolution or data gradient, as a matrix product of `source`'s pixels with `weight`."""

    source: Tensor
    weight: Tensor
    """Contiguous: (channels, KH, KW, depth) if `depth_last`, else (depth, KH, KW, channels)."""
    depth_last: bool
    backward: bool
    stride: int
    input_size: tuple[int, int]
    groups: int
    light: bool
    """The epilogue is small enough to leave room for 128 accumulators a thread on sm_90."""

    @property
    def channels(self) -> int:
        return self.weight.shape[0 if self.depth_last else -1]

    @property
    def grid(self) -> tuple[int, int]:
        height, width = self.input_size
        return triton.cdiv(height, self.stride), triton.cdiv(width, self.stride)

    @property
    def pixels(self) -> int:
        """In one group."""
        return len(self.source) // self.groups * math.prod(self.grid)

    @property
    def phases(self) -> int:
        return self.stride**2 if self.backward else 1

    def tilings(self) -> list[Tiling]:
        """The likeliest first. Each costs a build, so there are at most three."""
        source, device = self.source, self.source.device
        # fp32 is cuDNN's, which obeys the user's TF32 setting. The interpreter takes it, for tight tests.
        if source.itemsize > 2 and device.type != "cpu":
            return []
        if source.itemsize == 1 and not self.depth_last:
            return []
        row_bytes = source.shape[-1] * source.itemsize
        if row_bytes % 16 or source.shape[-1] > DEEPEST:
            return []
        depth = (32 if row_bytes <= 32 else 64 if row_bytes % 128 else 128) // min(source.itemsize, 2)
        channels = 16 if self.channels <= 16 else 64 if self.channels % 128 else 128
        # Descriptors put the pixels along wgmma's wide side, and pointers the channels.
        narrow = Tiling(True, 128, 64, depth, 4, 3)
        if channels < 128:
            described, pointed = (
                [narrow] if channels == 64 else [],
                [Tiling(False, 128, channels, depth, 4, 3)],
            )
        elif self.groups * self.phases * self.pixels * self.channels < 0.9 * _H100_PROCESSORS * 128 * 128:
            described, pointed = [Tiling(True, 128, 64, depth, 4, 4)], [Tiling(False, 64, 128, depth, 4, 4)]
        else:
            warps = 4 if self.light and generation(device) == 9 else 8
            described = [Tiling(True, 128, 128, depth, warps, 3), narrow]
            pointed = [Tiling(False, 128, 128, depth, 8, 3), Tiling(False, 64, 128, depth, 4, 4)]
        return [*filter(self._describable, described), *pointed][:3]

    def _describable(self, tiling: Tiling) -> bool:
        """Whether each tile is whole rows or whole images, on a GPU that has the copy engine."""
        height, width = self.grid
        area = height * width
        whole = tiling.pixels % width == 0 and (tiling.pixels % area == 0 or area % tiling.pixels == 0)
        return (
            whole
            and generation(self.source.device) >= 9
            and self.weight.shape[1] == 3
            and self.source.shape[-1] % tiling.depth == 0
            and (self.backward or all(size % self.stride == 0 for size in self.input_size))
            and all(tensor.data_ptr() % 16 == 0 for tensor in (self.source, self.weight))
        )

    def _descriptors(self, tiling: Tiling) -> tuple[TensorDescriptor, TensorDescriptor]:
        (height, width), stride = self.grid, 1 if self.backward else self.stride
        rows = min(height, tiling.pixels // width)
        box = [tiling.pixels // (rows * width), rows, 1, width, tiling.depth]
        images, depth = len(self.source), self.source.shape[-1]
        shape = [images, height, stride, width, stride * depth]
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        slab = [tiling.channels, tiling.depth] if self.depth_last else [tiling.depth, tiling.channels]
        row = math.prod(self.weight.shape[1:])
        return (
            TensorDescriptor(self.source, shape, strides, box),
            TensorDescriptor(self.weight, [len(self.weight), row], [row, 1], slab),
        )

    def slots(self, tiling: Tiling) -> int:
        """How many programs work on each channel of one group."""
        return self.phases * triton.cdiv(self.pixels, tiling.pixels)

    def launch(self, kernel: Any, tiling: Tiling, *tensors: Tensor | None, **options: Any) -> None:
        operands = self._descriptors(tiling) if tiling.descriptors else (self.source, self.weight)
        programs = triton.cdiv(self.pixels, tiling.pixels) * triton.cdiv(self.channels, tiling.channels)
        unit = 16 // self.source.itemsize
        sizes = (self.pixels, *self.grid, *self.input_size, self.weight.shape[1], self.stride)
        # With no tile hanging over, the epilogue's masks fold away.
        whole = self.pixels % tiling.pixels == 0 and all(size % self.stride == 0 for size in self.input_size)
        launch(
            kernel,
            (programs, self.groups, self.phases),
            *operands,
            *tensors,
            *sizes,
            self.source.shape[-1] // unit,
            self.channels // OCTET,
            WHOLE=whole,
            UNIT=unit,
            **tiling.options(),
            **options,
        )
