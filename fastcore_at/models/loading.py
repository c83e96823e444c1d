"""Turns a checkpoint, ours or another project's, into a model for images in [0, 1]."""

import logging
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from fastcore_at.errors import InputError
from fastcore_at.models.checkpoint import OWN_MODULE, Card, find_checkpoint, is_ours, read_checkpoint
from fastcore_at.models.foreign import read_weights
from fastcore_at.models.matching import State, TooLargeError, build_for, fitting_models, misfits, renamed
from fastcore_at.models.modules import check_module
from fastcore_at.models.normalization import Normalization, Numbers, choose_normalization
from fastcore_at.models.plausibility import check_plausible
from fastcore_at.models.trust import trusted_name
from fastcore_at.options import plain_name

logger = logging.getLogger("fastcore_at")


@dataclass(frozen=True)
class Loaded:
    network: nn.Module
    """In eval mode, without its normalisation."""
    name: str
    normalization: Normalization
    card: Card | None
    """None for another project's file."""
    entry: str | None = None

    def whole(self) -> nn.Module:
        return self.normalization.around(self.network).eval()


def load(
    source: str | Path,
    checkpoint: str = "best",
    *,
    model: nn.Module | str | None = None,
    normalization: str | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    entry: str | None = None,
    check_on: tuple[Tensor, Tensor] | None = None,
) -> nn.Module:
    """The model of a run folder or checkpoint file, in eval mode. It takes images in [0, 1].

    `model` is your own module to fill, or a model's name. Another project's file needs it, and takes a
    `normalization` by name, or `mean` and `std`. `entry` picks one of several state dicts in a file.
    `check_on` is images and labels, on which a wrong normalisation or architecture is refused.
    """
    path, chosen = find_checkpoint(source, checkpoint), choose_normalization(normalization, mean, std)
    loaded = open_checkpoint(path, model, chosen, entry)
    if check_on is not None:
        for doubt in check_plausible(loaded.network, loaded.name, loaded.normalization, *check_on):
            logger.warning("%s", doubt)
    elif loaded.card is None and chosen is None:
        logger.warning(
            "%s does not say how its inputs were normalised, so they are left in [0, 1]. "
            'State it with normalization= ("none" if so), or test it with check_on=(x, y).',
            path,
        )
    return loaded.whole()


def open_checkpoint(
    path: Path,
    model: nn.Module | str | None = None,
    normalization: Normalization | None = None,
    entry: str | None = None,
) -> Loaded:
    card: Card | None = None
    if is_ours(path):
        state, card = read_checkpoint(path)
        stated = Normalization(tuple(card.mean), tuple(card.std))
        if normalization not in (None, stated):
            raise InputError(f"{path} states its own normalization, {stated}. Give no other.")
        if entry is not None:
            raise InputError(f"{path} holds one set of weights, so it has no entry {entry!r}.")
        normalization = stated
        model = trusted_name(path, card) if model is None else model
    else:
        state, entry = read_weights(path, entry)
        if model is None:
            raise InputError(f"{path} does not say which model it fills. {_advice(state)}")
    if not isinstance(model, str):
        check_module(model)
        network, name = model, OWN_MODULE
    else:
        model = plain_name(model)
        sizes = (card.num_classes, card.shape[0]) if card else ()
        try:
            network, name = build_for(state, model, *sizes), model
        except TooLargeError as error:
            raise InputError(f"{path} does not fit: {error} {_advice(state)}") from None
    if wrong := misfits(state, network):
        raise InputError(
            f"{path} does not fit {'this module' if name == OWN_MODULE else name}: "
            f"{len(wrong)} tensors differ ({wrong[0]}). {_advice(state)}"
        )
    network.load_state_dict(renamed(state, network))
    return Loaded(network.eval(), name, normalization or Normalization(), card, entry)


def _advice(state: State) -> str:
    if names := fitting_models(state):
        return f"Its tensors are those of {' or '.join(names)}: name that with --model, or model= in Python."
    return "No built-in model has its tensors: give yours with --model MODULE:FACTORY, or model= in Python."
