"""The model as a fixed-step attack sees it: behind the caller's normalisation, and at some precision."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastcore_at.attacks.multistep import Mode, Slope
from fastcore_at.attacks.oracle import lengths
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.evaluation.oracles import Narrow
from fastcore_at.kernels.proof import full_precision

_SPOT_CHECKED = 8


class Affine(NamedTuple):
    """The model takes `images * scale + shift`."""

    scale: Tensor
    shift: Tensor


class View(ModelNetwork):
    """Every layer runs in the mode that it is in. Only 16 bits are fused."""

    classes = 0
    """Known after the first pass."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, affine: Affine | None) -> None:
        super().__init__(model, dtype, fuse=dtype.itemsize < 4)
        self._affine = affine

    def logits(self, images: Tensor) -> Tensor:
        logits = self.constant(self._inputs(images)).logits
        self.classes = logits.shape[1]
        return logits

    def pullback(self, slope: Slope, images: Tensor, *, mode: Mode = "train") -> tuple[Tensor, Tensor]:
        gradient, logits = self._input_gradient(slope, self._inputs(images))
        self.classes = logits.shape[1]
        return gradient if self._affine is None else gradient * self._affine.scale, logits

    def _input_gradient(self, slope: Slope, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return super().pullback(slope, inputs)

    def _run_plain(self, images: Tensor, taps: object) -> tuple[Tensor, None]:
        """No features are needed, so no hooks are put on the user's layers."""
        return self._model(images), None

    def _inputs(self, images: Tensor) -> Tensor:
        return images if self._affine is None else (images * self._affine.scale).add_(self._affine.shift)


class CheckedView(View):
    """An eval-mode model in fp16. Each sample's gradient has a scale of its own, which no step notices."""

    def __init__(self, model: nn.Module, affine: Affine | None) -> None:
        super().__init__(model, torch.float16, affine)
        self._oracle = Narrow(self, torch.float16)
        self._verdicts: list[Tensor] = []
        self._last: tuple[Tensor, Tensor] | None = None

    def _input_gradient(self, slope: Slope, inputs: Tensor) -> tuple[Tensor, Tensor]:
        peaks = []

        def tangent(logits: Tensor) -> Tensor:
            seed = slope(logits.detach())
            peaks.append(lengths(seed, "linf"))
            return (logits * seed.div_(peaks[0][:, None]).nan_to_num_(0, 0, 0)).sum(1)

        found = self._oracle.slope(tangent, inputs)
        # Where the loss is flat in fp32 too, no gradient was lost.
        self._verdicts.append(found.sound | (peaks[0] == 0))
        self._last = inputs, found.logits
        return found.gradient, found.logits

    def take_verdict(self) -> Tensor:
        """Whether no gradient since the last verdict left fp16's range, and the plain model agrees."""
        assert self._last is not None
        inputs, logits = (tensor[:_SPOT_CHECKED] for tensor in self._last)
        with torch.no_grad(), full_precision():
            exact = self._model(inputs.contiguous())
        slack = self._oracle.tolerance * (exact.amax(1) - exact.amin(1)).amax()
        sound = torch.stack(self._verdicts).all() & ((exact - logits).abs().amax() <= slack)
        self._verdicts, self._last = [], None
        return sound
