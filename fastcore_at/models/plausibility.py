"""Tells a wrongly loaded checkpoint from a weak model, by trying it on labelled images.

Weights load without complaint under any normalisation, and into any architecture with the same keys.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastcore_at.errors import InputError, is_out_of_memory
from fastcore_at.loaders import stratified_order
from fastcore_at.models.matching import build_for, fitting_models
from fastcore_at.models.modules import logits_of
from fastcore_at.models.names import BUILT_IN
from fastcore_at.models.normalization import NORMALIZATIONS, Normalization

SAMPLES = 256
_BATCH = 32
# A rival must be ahead by this share of the images, and by this many standard errors.
_LEAD, _ERRORS = 0.05, 3
# A working model gets at least this share of the way from guessing to perfect.
_SKILL = 0.1
# How far a batch norm's input may lie from its stored statistics: a factor in spread, spreads in mean.
_SCALE, _SHIFT = 1.7, 1.0
_OVERRIDE = "To score it as it is, pass --no-check, or leave out check_on= in Python."


@torch.no_grad()
def check_plausible(
    network: nn.Module, name: str, normalization: Normalization, x: Tensor, y: Tensor
) -> list[str]:
    """Refuse a set-up that a known other one clearly beats, or that only guesses. Return lesser doubts."""
    y = torch.as_tensor(y).cpu()
    chosen = torch.from_numpy(stratified_order(y.numpy(), 0)[:SAMPLES])
    x, y = torch.as_tensor(x)[chosen].to(next(network.parameters())), y[chosen]
    model = normalization.around(network)
    try:
        right = _right(model, x, y)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{name} with normalization {normalization} cannot take images of shape "
            f"{tuple(x.shape[1:])}: {error}"
        ) from error

    ahead = [
        (int(theirs.sum()), options)
        for options, rival in _rivals(network, name, normalization, x.shape[1])
        if (theirs := _if_clearly_better(rival, right, x, y)) is not None and not _only_guesses(theirs, y)
    ]
    setup = f"As {name} with normalization {normalization}, the checkpoint gets {int(right.sum())}"
    if ahead:
        count, options = max(ahead, key=lambda pair: pair[0])
        raise InputError(
            f"{setup} of {len(y)} clean images right, but {count} with {options}. "
            f"Use what it was trained with. {_OVERRIDE}"
        )
    if len(y) >= _BATCH and _only_guesses(right, y):
        raise InputError(
            f"{setup} of {len(y)} clean images right, which is little better than guessing. Check its "
            f"architecture, its normalization, the data set and the order of the classes. {_OVERRIDE}"
        )
    return _drift(model, network, x[: 2 * _BATCH]) if len(y) >= _BATCH else []


def _only_guesses(right: Tensor, y: Tensor) -> bool:
    recalls = [float(right[y == label].float().mean()) for label in y.unique()]
    chance = 1 / max(len(recalls), 2)
    return sum(recalls) / len(recalls) < chance + _SKILL * (1 - chance)


def _right(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return torch.cat([logits_of(model(part)).argmax(1).cpu() for part in x.split(_BATCH)]) == y


def _rivals(
    network: nn.Module, name: str, normalization: Normalization, channels: int
) -> Iterator[tuple[str, nn.Module]]:
    """Other ways to load the same tensors, each with the options that choose it."""
    state, networks = network.state_dict(), {"": network}
    for twin in fitting_models(state) if name in BUILT_IN else []:
        if twin != name:
            networks[f"--model {twin} "] = other = build_for(state, twin).to(next(network.parameters()))
            other.eval().load_state_dict(state)
    for model_option, other in networks.items():
        for label, known in NORMALIZATIONS.items():
            if known.suits(channels) and (model_option or known != normalization):
                yield f"{model_option}--normalization {label}", known.around(other)


def _if_clearly_better(rival: nn.Module, right: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    def clear(gains: int, losses: int) -> bool:
        return gains - losses > max(_LEAD * len(y), _ERRORS * math.sqrt(gains + losses))

    # A rival gains only on the mistakes, so a sound set-up costs few passes.
    if not clear(int((~right).sum()), 0):
        return None
    theirs = right.clone()
    theirs[~right] = _right(rival, x[~right], y[~right])
    if not clear(gains := int(theirs[~right].sum()), 0):
        return None
    if right.any():
        theirs[right] = _right(rival, x[right], y[right])
    return theirs if clear(gains, int((~theirs[right]).sum())) else None


def _drift(model: nn.Module, network: nn.Module, x: Tensor) -> list[str]:
    """Batch norms remember their inputs in training, which exposes set-ups that are on no list."""
    found: list[str] = []
    names = {
        layer: name
        for name, layer in network.named_modules()
        if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats
    }

    def compare(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        assert layer.running_mean is not None and layer.running_var is not None
        variance, mean = torch.var_mean(inputs[0].float(), (0, 2, 3))
        # Sums over channels, so that dead ones have no say.
        stored = layer.running_var.sum() + layer.eps
        scale = float(((variance.sum() + layer.eps) / stored).sqrt())
        shift = float(((mean - layer.running_mean).square().sum() / stored).sqrt())
        if not (1 / _SCALE < scale < _SCALE and shift < _SHIFT):
            found.append(
                f"The input of {names[layer]} is unlike what it saw in training: {scale:.2g} times the "
                f"spread, and a mean {shift:.2g} spreads away. The normalization, the architecture or the "
                "data may be wrong."
            )

    hooks = [layer.register_forward_pre_hook(compare) for layer in names]
    try:
        model(x)
    finally:
        for hook in hooks:
            hook.remove()
    return found[:1]
