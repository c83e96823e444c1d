"""LAW's Lipschitz regulariser: how far outputs and features move, over how far the input moved."""

from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.kernels.launch import launch
from fastcore_at.kernels.layout import as_images, in_pieces, laid_out_as, sample_size, walkable
from fastcore_at.kernels.operator import Operator
from fastcore_at.kernels.perturb import at_least
from fastcore_at.kernels.proof import noise_like

Form = Literal["authors", "paper"]

_AUTHORS_OFFSET = tl.constexpr(0.125)
_PAPER_FLOOR = tl.constexpr(1e-12)
_LONGEST_ROW = 8192
_BLOCK = 1024


def lipschitz_ratio(
    logits: Tensor,
    reference_logits: Tensor,
    features: Tensor,
    reference_features: Tensor,
    images: Tensor,
    reference_images: Tensor,
    form: Form = "authors",
) -> Tensor:
    """A scalar, differentiable once in the logits and features. The images are constants.

    "authors": (MSE of the logits' softmaxes + MSE of the features' softmaxes) / (MSE of the images + 0.125).
    "paper": the batch mean of (squared logit distance + squared feature distance) / squared image distance.
    """
    if form not in ("authors", "paper"):
        raise ValueError(f"Unknown form {form!r}. Use authors or paper.")
    if torch.is_grad_enabled() and (images.requires_grad or reference_images.requires_grad):
        raise ValueError("lipschitz_ratio has no gradient in the images. Detach them.")
    images = as_images(images)
    rows = [_as_rows(tensor, images) for tensor in (logits, reference_logits, features, reference_features)]
    paired = rows[0].shape == rows[1].shape and rows[2].shape == rows[3].shape
    if not paired or not len(images) == len(rows[0]) == len(rows[2]) > 0:
        raise ValueError(
            "Logits, features and images need one batch size, above 0, and their references' shapes."
        )
    reference_images = laid_out_as(images, reference_images).to(images.dtype)
    return _forward(rows[0], rows[1], rows[2], rows[3], images, reference_images, form == "authors")[0]


def _as_rows(values: Tensor, images: Tensor) -> Tensor:
    if values.ndim < 2 or 0 in values.shape[1:] or not values.is_floating_point():
        raise ValueError("Logits and features need a row of floating-point values for each sample.")
    if values.device != images.device:
        raise ValueError(f"Logits and features must be on the images' device, {images.device}.")
    return values.flatten(1).contiguous()


def _gap(values: Tensor, reference: Tensor, dtype: torch.dtype, authors: bool) -> Tensor:
    values, reference = values.to(dtype), reference.to(dtype)
    if authors:
        return _squared_gaps(values.softmax(1), reference.softmax(1)).mean(1)
    return _squared_gaps(values, reference).sum(1)


def _squared_gaps(values: Tensor, reference: Tensor) -> Tensor:
    return F.mse_loss(values, reference, reduction="none")


def _forward_reference(
    logits: Tensor,
    reference_logits: Tensor,
    features: Tensor,
    reference_features: Tensor,
    images: Tensor,
    reference_images: Tensor,
    authors: bool,
) -> tuple[Tensor, Tensor]:
    """The ratio, and each sample's weight in it."""
    gaps = _gap(logits, reference_logits, images.dtype, authors)
    gaps = gaps + _gap(features, reference_features, images.dtype, authors)
    axes = tuple(range(1, images.ndim))
    moved = torch.cat([_squared_gaps(*pair).sum(axes) for pair in in_pieces(images, reference_images)])
    if authors:
        moved = (moved.sum() / images.numel() + _AUTHORS_OFFSET.value).expand_as(gaps)
    weights = 1 / (len(gaps) * moved.clamp_min(_PAPER_FLOOR.value))
    return (gaps * weights).sum(), weights


def _backward_reference(
    logits: Tensor,
    reference_logits: Tensor,
    features: Tensor,
    reference_features: Tensor,
    weights: Tensor,
    upstream: Tensor,
    authors: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    factor = 2 * upstream * weights[:, None]

    def slopes(values: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        p, q = values.to(weights.dtype), reference.to(weights.dtype)
        if not authors:
            slope = (p - q).mul_(factor)
            return slope.to(values.dtype), (-slope).to(reference.dtype)
        p, q = p.softmax(1), q.softmax(1)
        slope = (p - q).mul_(factor / p.shape[1])
        through_p = p.mul_(slope - (p * slope).sum(1, keepdim=True))
        through_q = q.mul_((q * slope).sum(1, keepdim=True) - slope)
        return through_p.to(values.dtype), through_q.to(reference.dtype)

    return *slopes(logits, reference_logits), *slopes(features, reference_features)


@triton.jit
def _row(
    pointer: tl.tensor, row: tl.tensor, size: tl.tensor, SOFTMAX: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    values = tl.load(pointer + row * size + columns, columns < size, 0.0).to(tl.float32)
    if SOFTMAX:
        values = tl.where(columns < size, values, float("-inf"))
        values = tl.exp(values - tl.max(values))
        values /= tl.sum(values)
    return values


@triton.jit
def _row_gap(
    values: tl.tensor,
    reference: tl.tensor,
    row: tl.tensor,
    size: tl.tensor,
    AUTHORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    gap = _row(values, row, size, AUTHORS, BLOCK) - _row(reference, row, size, AUTHORS, BLOCK)
    return tl.sum(gap * gap) / size if AUTHORS else tl.sum(gap * gap)


@triton.jit
def _distances_kernel(
    logits: tl.tensor,
    reference_logits: tl.tensor,
    features: tl.tensor,
    reference_features: tl.tensor,
    images: tl.tensor,
    reference_images: tl.tensor,
    gaps: tl.tensor,
    moved: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    pixels: tl.tensor,
    AUTHORS: tl.constexpr,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # PARTS programs share a large image, so that a small batch still fills the GPU.
    row, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    squares = tl.zeros((BLOCK,), tl.float32)
    for block in range(part, tl.cdiv(pixels, BLOCK), PARTS):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        at, inside = row * pixels + columns, columns < pixels
        shift = tl.load(images + at, inside, 0.0) - tl.load(reference_images + at, inside, 0.0)
        squares += shift * shift
    tl.store(moved + tl.program_id(0), tl.sum(squares))
    if part == 0:
        gap = _row_gap(logits, reference_logits, row, classes, AUTHORS, CLASSES)
        tl.store(gaps + row, gap + _row_gap(features, reference_features, row, width, AUTHORS, WIDTH))


@triton.jit
def _ratio_kernel(
    gaps: tl.tensor,
    moved: tl.tensor,
    ratio: tl.tensor,
    weights: tl.tensor,
    batch: tl.tensor,
    elements: tl.tensor,
    AUTHORS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if AUTHORS:
        squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, batch * PARTS, BLOCK):
            at = start + tl.arange(0, BLOCK)
            squares += tl.load(moved + at, at < batch * PARTS, 0.0)
        shared = tl.sum(squares) / elements + _AUTHORS_OFFSET
    ROWS: tl.constexpr = BLOCK // PARTS
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, batch, ROWS):
        rows = start + tl.arange(0, ROWS)
        if AUTHORS:
            distance = tl.zeros((ROWS,), tl.float32) + shared
        else:
            parts = tl.load(moved + rows[:, None] * PARTS + tl.arange(0, PARTS), rows[:, None] < batch, 0.0)
            distance = at_least(tl.sum(parts, axis=1), _PAPER_FLOOR)
        weight = 1.0 / (batch * distance)
        tl.store(weights + rows, weight, rows < batch)
        total += weight * tl.load(gaps + rows, rows < batch, 0.0)
    tl.store(ratio, tl.sum(total))


@triton.jit
def _slopes_kernel(
    values: tl.tensor,
    reference: tl.tensor,
    values_slope: tl.tensor,
    reference_slope: tl.tensor,
    weights: tl.tensor,
    upstream: tl.tensor,
    size: tl.tensor,
    AUTHORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    p, q = _row(values, row, size, AUTHORS, BLOCK), _row(reference, row, size, AUTHORS, BLOCK)
    slope = 2.0 * tl.load(upstream) * tl.load(weights + row) * (p - q)
    through_p, through_q = slope, -slope
    if AUTHORS:
        slope /= size
        through_p, through_q = p * (slope - tl.sum(p * slope)), q * (tl.sum(q * slope) - slope)
    tl.store(values_slope + row * size + columns, through_p, columns < size)
    tl.store(reference_slope + row * size + columns, through_q, columns < size)


def _warps(*rows: Tensor) -> int:
    return 4 if max(row.shape[1] for row in rows) <= 2048 else 16


def _empty_ratio(*args: Any) -> tuple[Tensor, Tensor]:
    images = args[4]
    return images.new_empty(()), images.new_empty(images.shape[0])


def _forward_on_triton(*args: Any) -> tuple[Tensor, Tensor]:
    *rows, images, reference_images, authors = args
    batch, pixels, classes, width = len(images), sample_size(images), rows[0].shape[1], rows[2].shape[1]
    parts = min(triton.next_power_of_2(triton.cdiv(pixels, 8 * _BLOCK)), 32)
    gaps, moved = images.new_empty(batch), images.new_empty(batch * parts)
    ratio, weights = _empty_ratio(*args)
    shared = {"AUTHORS": authors, "PARTS": parts}
    launch(
        _distances_kernel,
        (batch * parts,),
        *(*rows, images, reference_images, gaps, moved, classes, width, pixels),
        CLASSES=triton.next_power_of_2(classes),
        WIDTH=triton.next_power_of_2(width),
        BLOCK=_BLOCK,
        num_warps=_warps(*rows),
        **shared,
    )
    launch(
        _ratio_kernel, (1,), gaps, moved, ratio, weights, batch, float(images.numel()), BLOCK=128, **shared
    )
    return ratio, weights


def _empty_slopes(*args: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, args[:4]))


def _backward_on_triton(*args: Any) -> Any:
    *rows, weights, upstream, authors = args
    slopes = _empty_slopes(*args)
    for pair in (slice(0, 2), slice(2, 4)):
        size = rows[pair.start].shape[1]
        tensors = (*rows[pair], *slopes[pair], weights, upstream)
        options = {"BLOCK": triton.next_power_of_2(size), "num_warps": _warps(*rows[pair])}
        launch(_slopes_kernel, (len(weights),), *tensors, size, AUTHORS=authors, **options)
    return slopes


def _rows_fit(*args: Any) -> bool:
    return all(row.is_contiguous() and row.shape[1] <= _LONGEST_ROW for row in args[:4])


def _exercised(*args: Any) -> list[Any]:
    """Equal rows would pass any body, and the gap between nearly equal ones is mostly rounding."""
    return [*(noise_like(row, seed) for seed, row in enumerate(args[:4])), *args[4:]]


_forward = Operator(
    "lipschitz_ratio",
    reference=_forward_reference,
    triton=_forward_on_triton,
    fake=_empty_ratio,
    accepts=lambda *args: _rows_fit(*args) and walkable(args[4], args[5]),
    exercised=_exercised,
)
_backward = Operator(
    "lipschitz_ratio_backward",
    reference=_backward_reference,
    triton=_backward_on_triton,
    fake=_empty_slopes,
    accepts=_rows_fit,
    exercised=_exercised,
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.authors = inputs[-1]


def _differentiate(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("lipschitz_ratio has no second derivative.")
    if upstream is None:
        return (None,) * 7
    return *_backward.overload(*ctx.saved_tensors, upstream, ctx.authors), None, None, None


_forward.set_gradient(_differentiate, _remember)
