"""Scores weights during a run, within a tenth of its time, and looks for catastrophic overfitting."""

import copy
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from fastcore_at.engine.network import ModelNetwork
from fastcore_at.evaluation import evaluate
from fastcore_at.methods import Method
from fastcore_at.models.checkpoint import Card, with_normalization
from fastcore_at.training.settings import Settings
from fastcore_at.training.splits import Splits, as_tensors

ROBUST = "pgd-10"
BUDGET = 0.09
"""Validation's share of the training cost."""

# What a forward pass costs beside one of training's: in the attack, which is not captured, and in plain fp32.
_RELATIVE_COSTS = {("cuda", True): (2.0, 20.0), ("cuda", False): (4.0, 4.0), ("cpu", True): (1.0, 2.5)}


def plan(settings: Settings, method: Method, splits: Splits, device: torch.device) -> tuple[int, int]:
    """How many samples to score, and how many times.

    The plan counts passes, not seconds, so that the same seed chooses the same checkpoint.
    """
    search, score = _RELATIVE_COSTS.get((device.type, settings.precision == "bf16"), (1.0, 1.0))
    if settings.precision == "fp16":
        search = score = _RELATIVE_COSTS.get((device.type, True), (1.0, 1.0))[1]
    per_sample = (1 + (method.averaging != "none")) * (21 * search + 2 * score) + 3 * search + score
    forward, to_input, to_weights = method.passes()
    affordable = (
        BUDGET * (forward + to_input + 2 * to_weights) * len(splits.train) * settings.epochs / per_sample
    )
    # Several looks at fewer samples catch a collapse sooner, but a small sample chooses badly.
    wanted = max(affordable / min(settings.epochs, 4), min(affordable, 500), 50, splits.train.num_classes)
    most = max(1000, 5 * splits.train.num_classes)
    samples = min(settings.val_samples or int(min(wanted, most)), len(splits.validation))
    return samples, min(settings.validations or max(int(affordable / samples), 1), settings.epochs)


def is_due(epochs_done: int, settings: Settings) -> bool:
    """Evenly spread, and always after the last epoch."""
    assert settings.validations is not None
    return epochs_done * settings.validations % settings.epochs < settings.validations


def has_collapsed(scores: Mapping[str, float]) -> bool:
    """Catastrophic overfitting: the model withstands one step, but not several."""
    return scores["fgsm"] - scores[ROBUST] >= 20 and scores[ROBUST] <= scores["fgsm"] / 2


class Validator:
    """Works on a copy of the model, so that training never sees it."""

    def __init__(
        self, model: nn.Module, card: Card, splits: Splits, settings: Settings, method: Method
    ) -> None:
        self._model = copy.deepcopy(model).requires_grad_(False).eval()
        self._whole = with_normalization(self._model, card)
        self._x, self._y = as_tensors(splits.validation.take(slice(settings.val_samples)))
        self._seed, self._method = settings.seed, method
        sizes = np.unique(splits.train.labels, return_counts=True)[1]
        self.balanced = bool(sizes.max() > 1.5 * sizes.min())
        fast = settings.precision == "bf16" and next(model.parameters()).dtype == torch.float32
        self._search = ModelNetwork(self._whole, torch.bfloat16, fuse=settings.fuse) if fast else None

    def score(
        self, state: Mapping[str, Tensor], watch: bool, on_batch: Callable[[], None]
    ) -> dict[str, float]:
        self._model.load_state_dict(state)
        result = evaluate(
            self._whole,
            self._x,
            self._y,
            ["clean", *["fgsm"] * watch, ROBUST],
            eps=self._method.eps,
            norm=self._method.norm,
            seed=self._seed,
            search=self._search,
            on_progress=lambda *_: on_batch(),
        )
        return result.balanced_accuracy if self.balanced else result.accuracy
