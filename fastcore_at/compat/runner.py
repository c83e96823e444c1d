"""Runs an ascent on a user's model: on a GPU, as one replay of a graph that outlives the call."""

import logging

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastcore_at.compat.ascent import Ascent, Found, Given
from fastcore_at.compat.cache import cached
from fastcore_at.compat.precision import get_precision
from fastcore_at.compat.views import CheckedView, View
from fastcore_at.engine.graphs import CudaGraphs
from fastcore_at.engine.inputs import check_values
from fastcore_at.engine.layout import probe
from fastcore_at.engine.loops import Action
from fastcore_at.evaluation.judge import unwrapped
from fastcore_at.evaluation.oracles import has_wide_head
from fastcore_at.evaluation.pool import widen_heap
from fastcore_at.evaluation.recording import capture_attack
from fastcore_at.evaluation.scoring import own_random_numbers
from fastcore_at.kernels.proof import cudnn_switch, without_autocast

logger = logging.getLogger("fastcore_at")


def run(model: nn.Module, ascent: Ascent, given: Given, stop_at: Tensor | None = None) -> Found:
    """In the modes that the model is in. The results are new tensors, the point laid out as `given.x`."""
    model = unwrapped(model, gather=False)
    with torch.inference_mode(False), torch.no_grad(), without_autocast():
        # A stop in 16 bits would leave samples that only the 16-bit model gets wrong.
        replayable = stop_at is None and ascent.steps > 0
        route = _route(model, ascent, given, get_precision() == "auto") if replayable else None
        found = route.replay(given) if route else None
        if route and route.is_checked and found is None:
            route = _route(model, ascent, given, narrow=False)
            found = route.replay(given) if route else None
        point, losses = found or _run_plainly(model, ascent, given, stop_at, route)
        return Found(torch.empty_like(given.x).copy_(point), None if losses is None else losses.clone())


def _route(model: nn.Module, ascent: Ascent, given: Given, narrow: bool) -> "_Route | None":
    forms = [value.shape if isinstance(value, Tensor) else value is None for value in given]
    key = ascent, narrow, given.x.dtype, *forms
    return cached(
        model, given.x, given.x.device, key, lambda twin, graphs: _Route(twin, ascent, given, narrow, graphs)
    )


def _check(given: Given, classes: int | None) -> None:
    """The images, and the labels too if the number of classes is known."""
    labels = [y for y in (given.y, given.second_y) if y is not None] if classes else []
    for y in labels or [torch.zeros(1, dtype=torch.int64, device="cpu")]:
        check_values(given.x, y, classes or 1)


def _laid_out(images: Tensor, layout: torch.memory_format) -> Tensor:
    return torch.empty_like(images, memory_format=layout).copy_(images)


def _run_plainly(
    model: nn.Module, ascent: Ascent, given: Given, stop_at: Tensor | None, route: "_Route | None"
) -> Found:
    _check(given, route.classes if route else None)
    layout = route.layout if route and given.x.is_cpu else torch.preserve_format
    view = View(model, given.x.dtype, given.affine)
    copies = given._replace(x=_laid_out(given.x, layout), start=_laid_out(given.start, layout))
    widen_heap()
    found = ascent(view, copies, stop_at)
    if route is None:
        _check(given, view.classes)
    return found


class _Route:
    """What is kept for one ascent, batch shape and state of a model: a layout and, if it can be, a graph."""

    def __init__(
        self, model: nn.Module, ascent: Ascent, given: Given, narrow: bool, graphs: CudaGraphs | None
    ) -> None:
        # A model may draw random numbers even in eval mode.
        with own_random_numbers(0, given.x.device):
            self.layout, self.classes = probe(model, given.x)
        _check(given, self.classes)
        training = [module for module in model.modules() if module.training]
        dtype = given.x.dtype
        if narrow and graphs and dtype == torch.float32 and has_wide_head(model, given.x):
            if not training:
                dtype = torch.float16
            elif any(isinstance(module, _BatchNorm) for module in training):
                # Batch statistics tie the samples together, so they cannot have a scale each.
                dtype = torch.bfloat16
        if training and dtype.itemsize > 2:
            # Dropout's mask depends on the layout.
            self.layout = torch.preserve_format
        self.is_checked, self._warned = dtype == torch.float16, False
        self._replay: Action | None = None
        if graphs is not None:
            self._capture(model, ascent, given, dtype, graphs)

    def _capture(
        self, model: nn.Module, ascent: Ascent, given: Given, dtype: torch.dtype, graphs: CudaGraphs
    ) -> None:
        def holder(value: Tensor | float | None) -> Tensor | None:
            if isinstance(value, Tensor):
                return _laid_out(value, self.layout if value.ndim == 4 else torch.preserve_format)
            return None if value is None else given.x.new_full((), value)

        held = self._held = Given._make(map(holder, given))
        point, losses = held.x.clone(), held.x.new_zeros(len(held.x))
        self._found = Found(point, losses if ascent.scored else None)
        sound = self._sound = torch.ones((), dtype=torch.bool, device=point.device)
        view = CheckedView(model, held.affine) if self.is_checked else View(model, dtype, held.affine)

        def action() -> None:
            with cudnn_switch("benchmark", True), cudnn_switch("deterministic", True), view.step():
                found = ascent(view, held)
                point.copy_(found.point)
                if found.losses is not None:
                    losses.copy_(found.losses)
                if isinstance(view, CheckedView):
                    sound.copy_(view.take_verdict())

        moving = [b for module in model.modules() if module.training for b in module.buffers(recurse=False)]
        replay = capture_attack(action, [point, losses, sound, *moving], model, graphs)
        if replay is action:
            self.is_checked = False
            del self._held, self._found
        else:
            # The view stays, in case the graph reads a tensor that only its programs hold.
            self._replay, self._view = replay, view

    def replay(self, given: Given) -> Found | None:
        """Tensors that the next replay overwrites. None without a graph, or if 16 bits were not enough."""
        if self._replay is None:
            return None
        for held, value in zip(self._held, given, strict=True):
            if isinstance(held, Tensor) and value is not None:
                held.copy_(value) if isinstance(value, Tensor) else held.fill_(value)
        _check(given, self.classes)
        self._replay()
        if not self.is_checked or self._sound:
            return self._found
        if not self._warned:
            logger.warning("fp16 was not exact enough for an attack. Such batches are redone in fp32.")
            self._warned = True
        return None
