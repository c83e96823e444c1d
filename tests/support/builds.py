"""Compiles recorded launches for real GPUs, on a machine that has none."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from fastcore_at.kernels.launch import LONGEST_LATER_AXIS

# The most shared memory that one block may ask for.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
ARCHITECTURES = (80, 90, 100)
SMALL_ARCHITECTURES = (86, 89, 120)


@dataclass(frozen=True)
class Build:
    name: str
    architecture: int
    registers: int
    stack: int
    shared: int
    ptx: str
    ttgir: str


_builds = {}


def build(launch, architecture):
    """Specialise with Triton's own binder, so that the hints are those of a real launch."""
    target = GPUTarget("cuda", architecture, 32)
    backend, kernel = make_backend(target), launch.kernel
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, extra = bind(*launch.args, **launch.options)
    key = (kernel.fn, architecture, str(specialization), str(extra))
    if key not in _builds:
        options, *source = kernel._pack_args(backend, dict(launch.options), bound, specialization, extra)
        compiled = triton.compile(ASTSource(kernel, *source), target=target, options=options.__dict__)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
            )
        registers, stack = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))
        shared, asm = compiled.metadata.shared, compiled.asm
        _builds[key] = Build(
            kernel.__name__, architecture, registers, stack, shared, asm["ptx"], asm["ttgir"]
        )
    return _builds[key]


def check_build(launch, architecture):
    built = check_fit(launch, architecture)
    assert built.stack == 0, f"{built.name} spills {built.stack} bytes on sm_{architecture}"
    return built


def check_fit(launch, architecture):
    """It builds, and the GPU would accept its launch."""
    built = build(launch, architecture)
    assert launch.grid[0] < 2**31, f"{built.name} has too large a grid"
    assert all(side <= LONGEST_LATER_AXIS for side in launch.grid[1:]), f"{built.name} has too large a grid"
    for described in (arg for arg in launch.args if isinstance(arg, TensorDescriptor)):
        # cuTensorMapEncodeTiled's limits. The descriptor itself checks its address and strides.
        box = described.block_shape
        assert max(box) <= 256 and box[-1] * described.base.itemsize % 16 == 0, f"{built.name} has box {box}"
    assert built.shared <= SHARED_BYTES[architecture], f"{built.name} needs {built.shared} shared bytes"
    return built


def check_wgmma(built):
    """On sm_90 every product is a wgmma of two shared-memory operands, filled by asynchronous copies.

    An operand that passes through registers gave wrong results on an H100 under Triton 3.6.
    """
    operands = re.findall(r"ttng\.warp_group_dot .*? : (\S+?)<.*? \* (\S+?)<", built.ttgir)
    assert operands and "wgmma.mma_async" in built.ptx, f"{built.name} does not use wgmma"
    assert set(operands) == {("!ttg.memdesc", "!ttg.memdesc")}, f"{built.name} multiplies from registers"
    assert "ttg.local_load" not in built.ttgir, f"{built.name} passes an operand through registers"
    assert "cp.async" in built.ptx, f"{built.name} has lost its asynchronous copies"
