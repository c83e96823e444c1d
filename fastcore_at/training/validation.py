"""Scores weights during a run, within a tenth of its time, and looks for catastrophic overfitting."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fastcore_at.engine.ranks import Ranks
from fastcore_at.evaluation.evaluator import Evaluator
from fastcore_at.evaluation.judge import Judge, device_of
from fastcore_at.evaluation.ledger import Ledger
from fastcore_at.evaluation.protocol import read_protocol
from fastcore_at.methods import Method
from fastcore_at.models.checkpoint import Card, with_normalization
from fastcore_at.training.images import for_scoring
from fastcore_at.training.settings import Settings
from fastcore_at.training.splits import Splits, is_skewed

ROBUST = "pgd-10"
WATCHED = "pgd-5"
BUDGET = 0.065
"""Validation's share of the training cost. The watch, at each epoch's end, gets its own."""
_WATCH_BUDGET = 0.02

# One size for the watch and for validation, since each size costs seconds of proofs.
_SLOTS = 256
_MOST_RESIDENT_BYTES = 2**28

_SEARCH_PRECISIONS = {("cuda", "bf16"): "fp16", ("cuda", "fp16"): "fp16", ("cpu", "bf16"): "bf16"}
# What a forward pass costs beside one of training's: in the attack, and in plain fp32.
_RELATIVE_COSTS = {
    ("cuda", "bf16"): (1.0, 20.0),
    ("cuda", "fp16"): (1.0, 20.0),
    ("cuda", "fp32"): (4.0, 4.0),
    ("cpu", "bf16"): (0.7, 2.0),
}


def plan(settings: Settings, method: Method, splits: Splits, device: torch.device) -> Settings:
    """Fill in how many samples to validate on, how many times, and how many samples to watch.

    The plan counts passes, not seconds, so that the same seed chooses the same checkpoint.
    """
    search, score = _RELATIVE_COSTS.get((device.type, settings.precision), (1.0, 1.0))
    forward, to_input, to_weights = method.passes()
    epoch_cost = (forward + to_input + 2 * to_weights) * len(splits.train)
    validation_cost = (1 + (method.averaging != "none")) * (21 * search + 2 * score) + 3 * search + score
    affordable = BUDGET * epoch_cost * settings.epochs / validation_cost
    # At least three looks, so that there is a checkpoint from before any collapse.
    wanted = max(affordable / min(settings.epochs, 3), 50, splits.train.num_classes)
    most = max(1000, 5 * splits.train.num_classes)
    samples = min(settings.val_samples or int(min(wanted, most)), len(splits.validation))
    times = settings.validations or max(int(affordable / samples), 1)
    watched = int(min(max(_WATCH_BUDGET * epoch_cost / (14 * search + 3 * score), 16), 256))
    watched = watched if settings.watch_samples is None else settings.watch_samples
    return dataclasses.replace(
        settings,
        val_samples=samples,
        validations=min(times, settings.epochs),
        watch_samples=min(watched, samples),
    )


def is_due(epochs_done: int, settings: Settings) -> bool:
    """Evenly spread, and always after the last epoch."""
    assert settings.validations is not None
    return epochs_done * settings.validations % settings.epochs < settings.validations


def beats(
    new: Mapping[str, float], kept: Mapping[str, float], samples: int, strictly: bool, same_epoch: bool
) -> bool:
    """Whether weights with the scores `new` are better than those with `kept`.

    The more robust win. Unless `strictly`, a lead within one standard error gives way to clean accuracy: in
    one epoch to any larger lead, and between epochs only to a clear one, or a run that overfits would be
    followed down by small steps.
    """

    def error(percentage: float) -> float:
        return (percentage * max(100 - percentage, 0) / samples) ** 0.5

    (robust, clean), (kept_robust, kept_clean) = ((scores[ROBUST], scores["clean"]) for scores in (new, kept))
    low, high = sorted((robust, kept_robust))
    is_close = low >= high - error(high) if same_epoch else high - low <= error(kept_robust)
    if is_close and not strictly:
        if same_epoch:
            return robust + clean > kept_robust + kept_clean
        if abs(clean - kept_clean) > 2 * error(kept_clean):
            return clean > kept_clean
    return (robust, clean) > (kept_robust, kept_clean)


def has_collapsed(one_step: float, many_steps: float) -> bool:
    """Catastrophic overfitting: the model withstands one step, but not several."""
    return one_step - many_steps >= 20 and many_steps <= one_step / 2


class Validator:
    """Works on a copy of the model, so that training never sees it. Its graphs last for the whole run."""

    def __init__(
        self, model: nn.Module, card: Card, splits: Splits, settings: Settings, method: Method, ranks: Ranks
    ) -> None:
        self._model = copy.deepcopy(model).requires_grad_(False).eval()
        x, y = for_scoring(splits.validation.take(slice(settings.val_samples)))
        device = device_of(model, x)
        x = x.to(device) if isinstance(x, Tensor) and x.nbytes <= _MOST_RESIDENT_BYTES else x
        self.balanced = is_skewed(splits.train.labels)
        precision = _SEARCH_PRECISIONS.get((device.type, settings.precision), "fp32")
        given = {"eps": method.eps, "norm": method.norm, "seed": settings.seed, "precision": precision}
        self._evaluator = Evaluator(
            Judge(with_normalization(self._model, card), x, y),
            read_protocol(given, math.prod(splits.validation.shape)),
            fuse=settings.fuse,
            capture=settings.capture,
            most_slots=_SLOTS,
            ranks=ranks,
        )

    def score(
        self,
        state: Mapping[str, Tensor],
        attacks: Sequence[str],
        samples: int | None,
        on_batch: Callable[[], None],
    ) -> dict[str, float]:
        # In place, so the graphs see the new weights.
        self._model.load_state_dict(state)
        result = self._evaluator.run(attacks, Ledger(), lambda _: on_batch(), samples)
        return result.balanced_accuracy if self.balanced else result.accuracy
