"""AutoAugment on the device, one launch for each of a sub-policy's two stages.

Every rounding is of integers, so the Triton body and the reference give the same levels on any device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from fastcore_at.kernels.autoaugment_policy import (
    AUTOCONTRAST,
    CIFAR10,
    COLOR,
    CONTRAST,
    EQUALIZE,
    OUTCOMES,
    SHARPNESS,
    Tables,
    tabulate,
)
from fastcore_at.kernels.gather import gather_batch
from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import as_images, walkable
from fastcore_at.kernels.operator import Operator
from fastcore_at.kernels.philox import below, checked_key, words, words_reference

_BLOCK = 512
_FILL = tl.constexpr(128)


def auto_augment(x: Tensor, key: Tensor | None = None, stream: int = 0, *, cutout: int = 0) -> Tensor:
    """`x` under AutoAugment's CIFAR-10 policy, with one hole of side `cutout`, as a channels-last batch.

    `x` is N x C x H x W, float32 in [0, 1], and is rounded to 8-bit levels. Give it another `stream` than the
    crop's, or the crop decides the sub-policy. The first call at a size copies tables to the device, so it
    must come before a capture.
    """
    if x.ndim != 4 or x.dtype != torch.float32 or x.shape[1] not in (1, 3) or 0 in x.shape[2:]:
        raise ValueError(
            "AutoAugment needs N x C x H x W float32 images with 1 or 3 channels, "
            f"but got {x.dtype} of shape {tuple(x.shape)}."
        )
    key = checked_key(key, x.device)
    levels = _operator(as_images(x), key, stream)
    # The hole comes from a sample's fourth word, which the policy leaves unused.
    return gather_batch(levels, torch.arange(len(x), device=x.device), key, stream, cutout=cutout)


def _empty_levels(x: Tensor, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], *x.shape[2:], x.shape[1]), dtype=torch.uint8)


def _reference(x: Tensor, key: Tensor, stream: int) -> Tensor:
    tables = tabulate(CIFAR10, x.shape[2], x.shape[3], x.device)
    halves = x.nan_to_num().clamp_(0, 1).mul_(510).to(torch.int16, memory_format=torch.contiguous_format)
    levels = (halves + 1) >> 1
    for steps in _draw_steps(tables, key, stream, len(x)):
        levels = _apply_steps(levels, steps, tables)
    # Quicker on the CPU than a transposing copy.
    return torch.stack(levels.byte().unbind(1), dim=3, out=_empty_levels(x))


def _draw_steps(tables: Tables, key: Tensor, stream: int, count: int) -> list[Tensor]:
    """For each stage, the step of each sample."""
    choice, *rolls, _ = words_reference(key, stream, count).T
    pair = choice * len(tables.steps) >> 32
    return [tables.steps[:, stage][pair, roll * OUTCOMES.value >> 32] for stage, roll in enumerate(rolls)]


def _apply_steps(levels: Tensor, steps: Tensor, tables: Tables) -> Tensor:
    """Every sample goes through a curve, a move and a blend, of which at most one changes it."""
    kind, magnitude = steps[:, 0, None, None], steps[:, 1, None, None]
    planes, grey = levels.flatten(2).long(), _grey_reference(levels)
    curves = tables.curves[steps[:, 2], None]
    curves = torch.where(kind == CONTRAST.value, _contrast_curves(grey, magnitude), curves)
    curves = _histogram_curves(planes, kind, curves).short()
    sources = tables.moves.index_select(0, steps[:, 3]).long()[:, None].expand_as(planes)
    moved = pad(curves.gather(2, planes), (0, 1), value=_FILL.value).gather(2, sources).view_as(levels)
    color, sharpness = (
        (magnitude * (kind == blend.value)).short()[..., None] for blend in (COLOR, SHARPNESS)
    )
    tenths = 10 * moved + color * (levels - grey) + sharpness * (levels - _blurred_reference(levels))
    return _quotient(tenths.clamp_(0, 2550), 10)


def _quotient(values: Tensor, divisor: int) -> Tensor:
    """`values // divisor` for int16 from 0 up. Exact, and CPUs have no vector integer division."""
    return values.float().add_(0.5).mul_(1 / divisor).short()


def _grey_reference(levels: Tensor) -> Tensor:
    if levels.shape[1] == 1:
        return levels
    red, green, blue = levels.int().split(1, dim=1)
    return ((2989 * red + 5870 * green + 1140 * blue) // 10000).short()


def _blurred_reference(levels: Tensor) -> Tensor:
    rows = levels[:, :, :-2] + levels[:, :, 1:-1] + levels[:, :, 2:]
    box = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    blurred = levels.clone()
    blurred[..., 1:-1, 1:-1] = _quotient(box + 4 * levels[..., 1:-1, 1:-1] + 6, 13)
    return blurred


def _contrast_curves(grey: Tensor, magnitude: Tensor) -> Tensor:
    level = torch.arange(256, dtype=torch.int32, device=grey.device)
    mean = (256 * grey.flatten(2).sum(2, keepdim=True) // grey.shape[2:].numel()).int()
    return (((10 + magnitude) * 256 * level - magnitude * mean) // 2560).clamp_(0, 255)


def _histogram_curves(planes: Tensor, kind: Tensor, otherwise: Tensor) -> Tensor:
    level = torch.arange(256, dtype=torch.int32, device=planes.device)
    counts = level.new_zeros((*planes.shape[:2], 256))
    counts.scatter_add_(2, planes, level.new_ones(()).expand_as(planes))
    present = counts.clamp(max=1)
    low, high = 255 - (present * (255 - level)).amax(2, True), (present * level).amax(2, True)
    share = (planes.shape[2] - counts.gather(2, high.long())) // 255
    darker = counts.cumsum(2, dtype=torch.int32) - counts
    equalizes = kind == EQUALIZE.value
    dividend = torch.where(equalizes, darker + share // 2, (level - low) * 255)
    divisor = torch.where(equalizes, share, (high - low) * (kind == AUTOCONTRAST.value))
    return torch.where(divisor > 0, (dividend // divisor.clamp(min=1)).clamp_(0, 255), otherwise)


@triton.jit
def _load_levels(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, 0)
    if values.dtype == tl.float32:
        # Counted in halves, since adding 0.5 would fuse with the product and round otherwise.
        halves = (tl.minimum(tl.where(values > 0, values, 0.0), 1.0) * 510.0).to(tl.int32)
        values = (halves + 1) >> 1
    return values.to(tl.int32)


@triton.jit
def _grey(
    pointers: tl.tensor, mask: tl.tensor, channel_stride: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    grey = _load_levels(pointers, mask)
    if CHANNELS == 3:
        green = _load_levels(pointers + channel_stride, mask)
        blue = _load_levels(pointers + 2 * channel_stride, mask)
        grey = (2989 * grey + 5870 * green + 1140 * blue) // 10000
    return grey


@triton.jit
def _histogram_curve(
    plane: tl.tensor, pixels: tl.tensor, kind: tl.tensor, PIXEL_STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    level = tl.arange(0, 256)
    counts = tl.zeros((256,), tl.int32)
    start = 0
    while start < pixels:
        at = start + tl.arange(0, BLOCK)
        counts += tl.histogram(_load_levels(plane + at * PIXEL_STRIDE, at < pixels), 256)
        start += BLOCK
    # The lanes past the end were counted as black.
    counts -= tl.where(level == 0, start - pixels, 0)
    low, high = tl.min(tl.where(counts > 0, level, 255)), tl.max(tl.where(counts > 0, level, 0))
    share = tl.sum(tl.where(level < high, counts, 0)) // 255
    dividend = tl.where(kind == EQUALIZE, tl.cumsum(counts) - counts + share // 2, (level - low) * 255)
    divisor = tl.where(kind == EQUALIZE, share, high - low)
    return tl.where(divisor > 0, _clamped(dividend // tl.maximum(divisor, 1)), level)


@triton.jit
def _clamped(levels: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(levels, 0), 255)


@triton.jit(do_not_specialize=["stream", "stage", "height", "width", "channel_stride"])
def _stage_kernel(
    images: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    curves: tl.tensor,
    moves: tl.tensor,
    key: tl.tensor,
    stream: tl.tensor,
    stage: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channel_stride: tl.tensor,
    PIXEL_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a channel of a sample. None reads what this launch writes."""
    slot, channel = (tl.program_id(0) // CHANNELS).to(tl.int64), tl.program_id(0) % CHANNELS
    choice, first, second, _ = words(key, stream, slot)
    outcome = below(tl.where(stage == 0, first, second), OUTCOMES)
    step = steps + ((below(choice, PAIRS) * 2 + stage) * OUTCOMES + outcome) * 4
    kind, magnitude = tl.load(step), tl.load(step + 1)
    pixels = height * width
    image = images + slot * pixels * CHANNELS
    plane = image + channel * channel_stride
    sources = moves + tl.load(step + 3).to(tl.int64) * pixels

    level = tl.arange(0, 256)
    curve = tl.load(curves + tl.load(step + 2) * 256 + level)
    if (kind == AUTOCONTRAST) | (kind == EQUALIZE):
        curve = _histogram_curve(plane, pixels, kind, PIXEL_STRIDE, BLOCK)
    elif kind == CONTRAST:
        totals = tl.zeros((BLOCK,), tl.int32)
        start = 0
        while start < pixels:
            at = start + tl.arange(0, BLOCK)
            totals += _grey(image + at * PIXEL_STRIDE, at < pixels, channel_stride, CHANNELS)
            start += BLOCK
        mean = (256 * tl.sum(totals.to(tl.int64)) // pixels).to(tl.int32)
        curve = _clamped(((10 + magnitude) * 256 * level - magnitude * mean) // 2560)

    start = 0
    while start < pixels:
        at = start + tl.arange(0, BLOCK)
        source = tl.load(sources + at, at < pixels, pixels)
        levels = tl.gather(curve, _load_levels(plane + source * PIXEL_STRIDE, source < pixels), 0)
        levels = tl.where(source < pixels, levels, _FILL)
        dull = levels
        if kind == COLOR:
            dull = _grey(image + at * PIXEL_STRIDE, at < pixels, channel_stride, CHANNELS)
        elif kind == SHARPNESS:
            inner = (at >= width) & (at < pixels - width) & (at % width > 0) & (at % width < width - 1)
            box = 4 * levels + 6
            for tap in tl.static_range(9):
                box += _load_levels(plane + (at + (tap // 3 - 1) * width + tap % 3 - 1) * PIXEL_STRIDE, inner)
            dull = tl.where(inner, box // 13, levels)
        levels = _clamped((10 * levels + magnitude * (levels - dull)) // 10)
        tl.store(out + (slot * pixels + at) * CHANNELS + channel, levels.to(tl.uint8), at < pixels)
        start += BLOCK


def _on_triton(x: Tensor, key: Tensor, stream: int) -> Tensor:
    count, channels, height, width = x.shape
    tables = tabulate(CIFAR10, height, width, x.device)
    constants = {"CHANNELS": channels, "PAIRS": len(tables.steps), "BLOCK": _BLOCK}
    for stage in range(2):
        out = _empty_levels(x)
        strides = (height * width, 1) if x.is_contiguous() else (1, channels)
        arguments = (x, out, *tables, key, stream, stage, height, width, *strides)
        launch(_stage_kernel, (count * channels,), *arguments, **constants)
        x = out.permute(0, 3, 1, 2)
    return out


_operator = Operator(
    "auto_augment",
    reference=_reference,
    triton=_on_triton,
    fake=_empty_levels,
    accepts=lambda x, *_: walkable(x),
)
