"""Convolution as a matrix product over shifted loads: the Triton kernels, forward and data gradient.

Both walk the convolution's output grid of `height` x `width`. With stride 2, the data gradient walks it once
for each of the four phases of the input grid, and uses only the taps that reach that phase.
"""

import triton
import triton.language as tl

from fastcore_at.kernels.network.activation import store_activated
from fastcore_at.kernels.network.finish import store_finished
from fastcore_at.kernels.network.statistics import store_moments
from fastcore_at.kernels.network.tiles import load_channels, load_tile, locate

# Run-time values, so that one build serves every layer.
_SIZES = [
    "pixels",
    "height",
    "width",
    "input_height",
    "input_width",
    "size",
    "stride",
    "depth_units",
    "octets",
]


# A GPU has no integer divider, so the main loop multiplies by fixed-point reciprocals.
_POINT = tl.constexpr(27)
_ONE = tl.constexpr(1 << _POINT.value)
DEEPEST = 2**16
"""The most summed channels for which those quotients are exact."""


@triton.jit
def _reciprocals(blocks: tl.tensor, taps: tl.tuple) -> tl.tuple:
    # A phase may have no taps.
    return tl.cdiv(_ONE, blocks), tl.cdiv(_ONE, tl.maximum(taps[1], 1))


@triton.jit
def _step(
    step: tl.tensor, blocks: tl.tensor, taps: tl.tuple, reciprocals: tl.tuple, DEPTH: tl.constexpr
) -> tl.tuple:
    """For one turn of the main loop: the shift down and across, the weight's tap, and the first channel."""
    _, across, first_down, first_across, direction, first_tap, row_taps, column_taps = taps
    tap = (step * reciprocals[0]) >> _POINT
    row = (tap * reciprocals[1]) >> _POINT
    column = tap - row * across
    return (
        first_down + row * direction,
        first_across + column * direction,
        first_tap + row * row_taps + column * column_taps,
        (step - tap * blocks) * DEPTH,
    )


@triton.jit
def _product_by_pointers(
    source: tl.tensor,
    weight: tl.tensor,
    image: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    valid: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    taps: tl.tuple,
    area: tl.tensor,
    depth: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    DEPTH_LAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    inner, columns = tl.arange(0, DEPTH), block * CHANNELS + tl.arange(0, CHANNELS)
    source_offsets = (((image * source_height + down) * source_width + across) * depth)[:, None] + inner[
        None, :
    ]
    if DEPTH_LAST:
        weight_offsets = inner[:, None] + (columns * area * depth)[None, :]
    else:
        weight_offsets = (inner * area * channels)[:, None] + columns[None, :]
    # Rows past the end are moved off the image, where no shift brings them back.
    down = tl.where(valid, down, -8)
    blocks = tl.cdiv(depth, DEPTH)
    reciprocals = _reciprocals(blocks, taps)
    total = tl.zeros((image.shape[0], CHANNELS), tl.float32)
    for step in range(taps[0] * taps[1] * blocks):
        shift_down, shift_across, tap, first = _step(step, blocks, taps, reciprocals, DEPTH)
        row, column = down + shift_down, across + shift_across
        on_image = (row >= 0) & (row < source_height) & (column >= 0) & (column < source_width)
        deep = first + inner < depth
        shifted = source + ((shift_down * source_width + shift_across) * depth + first)
        pixels = tl.load(shifted + source_offsets, on_image[:, None] & deep[None, :], other=0.0)
        slab = weight + (tap * depth + first if DEPTH_LAST else (first * area + tap) * channels)
        weights = tl.load(slab + weight_offsets, deep[:, None] & (columns < channels)[None, :], other=0.0)
        total = tl.dot(pixels, weights, total)
    return total


@triton.jit
def _box_corner(first_pixel: tl.tensor, height: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    return first_pixel // WIDTH // height, first_pixel // WIDTH % height


@triton.jit
def _box_positions(
    source: tl.tensor_descriptor, first_pixel: tl.tensor, height: tl.tensor, PIXELS: tl.constexpr
) -> tl.tuple:
    """Each pixel's image, row and column. The box's sides are constant powers of two, so these are shifts."""
    ROWS: tl.constexpr = source.block_shape[1]
    WIDTH: tl.constexpr = source.block_shape[3]
    image, down = _box_corner(first_pixel, height, WIDTH)
    within = tl.arange(0, PIXELS)
    return image + within // (ROWS * WIDTH), down + within // WIDTH % ROWS, within % WIDTH


@triton.jit
def _product_by_descriptors(
    source: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    first_pixel: tl.tensor,
    height: tl.tensor,
    stride: tl.tensor,
    taps: tl.tuple,
    depth: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    DEPTH_LAST: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`source` views (N, H/stride, stride, W/stride, stride * C). Loads off the image read zero."""
    image, down = _box_corner(first_pixel, height, source.block_shape[3])
    blocks = depth // DEPTH
    reciprocals = _reciprocals(blocks, taps)
    # The stride is 1 or 2, so this is both the shift and the mask that divide by it, rounding down.
    bit = stride - 1
    total = tl.zeros((CHANNELS, PIXELS), tl.float32)
    for step in range(taps[0] * taps[1] * blocks):
        shift_down, shift_across, tap, first = _step(step, blocks, taps, reciprocals, DEPTH)
        corner = [
            image,
            down + (shift_down >> bit),
            shift_down & bit,
            shift_across >> bit,
            (shift_across & bit) * depth + first,
        ]
        pixels = source.load(corner).reshape(PIXELS, DEPTH)
        if DEPTH_LAST:
            weights = weight.load([block * CHANNELS, tap * depth + first])
        else:
            weights = weight.load([first, tap * channels + block * CHANNELS]).T
        # Weights on the left: a reshaped left operand passes through registers, and Triton 3.6 then errs.
        total = tl.dot(weights, pixels.T, total)
    return total.T


@triton.jit(do_not_specialize=_SIZES)
def forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    gate: tl.tensor,
    moments: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    input_height: tl.tensor,
    input_width: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    depth_units: tl.tensor,
    octets: tl.tensor,
    ACTIVATION: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    WHOLE: tl.constexpr,
    UNIT: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, rows, valid, block = locate(pixels, octets, PIXELS, CHANNELS)
    depth, channels = depth_units * UNIT, octets * 8
    if WHOLE:
        valid = tl.full((PIXELS,), True, tl.int1)
    taps = (size, size, -(size // 2), -(size // 2), 1, 0, size, 1)
    if DESCRIPTORS:
        values = _product_by_descriptors(
            x, weight, tl.program_id(1) * pixels + tile * PIXELS, height, stride,
            taps, depth, block, channels, True, PIXELS, CHANNELS, DEPTH,
        )  # fmt: skip
    else:
        image, down, across = rows // width // height, rows // width % height, rows % width
        values = _product_by_pointers(
            x, weight, image, down * stride, across * stride, valid, input_height, input_width,
            taps, size * size, depth, block, channels, True, CHANNELS, DEPTH,
        )  # fmt: skip
    if weight_scale is not None:
        values *= load_channels(weight_scale, 0, block, channels, CHANNELS)[None, :]
    if bias is not None:
        values += load_channels(bias, 0, block, channels, CHANNELS)[None, :]
    if residual is not None:
        values += load_tile(residual, rows, valid, block, channels, CHANNELS).to(tl.float32)
    store_activated(values, out, gate, rows, valid, block, octets, ACTIVATION)
    if moments is not None:
        # Of the rounded values, since those are what gets normalised.
        stored = values.to(out.dtype.element_ty).to(tl.float32)
        store_moments(stored, moments, tile, valid, block, pixels, channels)


@triton.jit(do_not_specialize=_SIZES)
def backward_kernel(
    gradient: tl.tensor,
    weight: tl.tensor,
    weight_scale: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    other: tl.tensor,
    other_table: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    input_height: tl.tensor,
    input_width: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    depth_units: tl.tensor,
    octets: tl.tensor,
    DEPTH_LAST: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    WHOLE: tl.constexpr,
    UNIT: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, rows, valid, block = locate(pixels, octets, PIXELS, CHANNELS)
    depth, channels = depth_units * UNIT, octets * 8
    # The last phase has the most taps, so it starts first.
    phase = stride * stride - 1 - tl.program_id(2)
    phase_down, phase_across = phase // stride, phase % stride
    reach_down, reach_across = phase_down + size // 2, phase_across + size // 2
    tap_down, tap_across = reach_down % stride, reach_across % stride
    taps = (
        tl.cdiv(size - tap_down, stride), tl.cdiv(size - tap_across, stride),
        reach_down // stride, reach_across // stride, -1,
        tap_down * size + tap_across, stride * size, stride,
    )  # fmt: skip
    first_pixel = tl.program_id(1) * pixels + tile * PIXELS
    if DESCRIPTORS:
        image, down, across = _box_positions(gradient, first_pixel, height, PIXELS)
    else:
        image, down, across = rows // width // height, rows // width % height, rows % width
    input_down, input_across = down * stride + phase_down, across * stride + phase_across
    valid &= (input_down < input_height) & (input_across < input_width)
    if WHOLE:
        valid = tl.full((PIXELS,), True, tl.int1)
    if DESCRIPTORS:
        values = _product_by_descriptors(
            gradient, weight, first_pixel, height, 1,
            taps, depth, block, channels, DEPTH_LAST, PIXELS, CHANNELS, DEPTH,
        )  # fmt: skip
        values = tl.where(valid[:, None], values, 0.0)
    else:
        values = _product_by_pointers(
            gradient, weight, image, down, across, valid, height, width,
            taps, size * size, depth, block, channels, DEPTH_LAST, CHANNELS, DEPTH,
        )  # fmt: skip
    if weight_scale is not None:
        values *= load_channels(weight_scale, 0, block, channels, CHANNELS)[None, :]
    tiles = tl.cdiv(pixels, PIXELS)
    store_finished(
        values, addend, gate, x, table, other, other_table, out, partials,
        (image * input_height + input_down) * input_width + input_across, valid, block, octets,
        phase * tiles + tile, stride * stride * tiles,
    )  # fmt: skip
