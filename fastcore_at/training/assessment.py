"""Scores a stored run or checkpoint, on the right data, and says which that was."""

import logging
from pathlib import Path
from typing import Any

from fastcore_at.engine.precision import choose_device
from fastcore_at.errors import InputError
from fastcore_at.evaluation import evaluate
from fastcore_at.evaluation.attacks import attack_names
from fastcore_at.loaders import ImageSet, has_split, hold_out, read_source
from fastcore_at.models.checkpoint import Card, find_checkpoint, read_checkpoint
from fastcore_at.models.loading import open_checkpoint
from fastcore_at.options import Count, convert
from fastcore_at.training.folder import Run
from fastcore_at.training.request import IN_MEMORY
from fastcore_at.training.splits import as_tensors, check_fits, in_stratified_order, read_held

logger = logging.getLogger("fastcore_at")


def assess(
    source: str | Path,
    attacks: str,
    *,
    checkpoint: str = "best",
    model: str | None = None,
    data: str | None = None,
    samples: int | None = None,
    device: str = "auto",
    eps: str | None = None,
    norm: str | None = None,
    **protocol: Any,
) -> dict[str, Any]:
    """The scores, with how they were obtained. eps and the norm default to those of training."""
    names = attack_names(attacks)
    path = find_checkpoint(source, checkpoint)
    card = read_checkpoint(path)[1]
    run = Run(path.parent)
    config = run.config if run.config_path.exists() else {}
    if config.get("identity", {}).get("data") != card.trained_on:
        config = {}
    images, origin, split = _given_data(data, card, config) if data else _own_data(card, config)
    check_fits(images, origin, tuple(card.shape), card.num_classes, tuple(card.class_names))
    x, y = as_tensors(images.take(slice(convert("samples", samples, Count | None))))
    network = open_checkpoint(path, model).whole().to(choose_device(device))
    same_norm = norm in (None, card.norm)
    result = evaluate(
        network,
        x,
        y,
        names,
        eps=card.eps if eps is None and same_norm else eps,
        norm=norm or card.norm,
        **protocol,
    )
    chose_it = path.stem != "last" and card.validation.get("split") == split
    return {
        **result.to_dict(),
        "data": origin,
        "split": split,
        "split_chose_checkpoint": chose_it,
        "checkpoint": str(path),
        "weights": card.weights,
        "epoch": card.epoch,
        "model": model or card.model,
        "method": card.method,
    }


def _given_data(source: str, card: Card, config: dict[str, Any]) -> tuple[ImageSet, str, str]:
    images = read_held(source, config.get("image_size") or None)
    if images.fingerprint() == card.trained_on:
        logger.warning("%s is the file that this model trained on, so these scores flatter it.", source)
        return images, source, "train"
    chooser = config.get("identity", {}).get("val_data")
    if chooser and in_stratified_order(images, config["seed"]).fingerprint() == chooser:
        return images, source, "test" if config["select_on"] == "test" else "validation"
    # A lone file does not say which split it is.
    is_test = has_split(source, "test") or source == config.get("test_data")
    return images, source, "test" if is_test else "given"


def _own_data(card: Card, config: dict[str, Any]) -> tuple[ImageSet, str, str]:
    """The run's test set, else its validation set, else its hold-out."""
    if not config:
        raise InputError("This checkpoint is not in its run's folder, so name the images with --data.")
    training = config["data"]
    if config["test_data"] not in ("", IN_MEMORY):
        return _given_data(config["test_data"], card, config)
    if training != IN_MEMORY and has_split(training, "test"):
        return _given_data(training, card, config)
    if config["val_data"] not in ("", IN_MEMORY):
        return _given_data(config["val_data"], card, config)
    if training == IN_MEMORY or "hold_out" not in config:
        raise InputError("This run's images came from memory, so name some with --data.")
    images = read_source(training, image_size=config["image_size"] or None)
    if images.fingerprint() != card.trained_on:
        raise InputError(f"{training} has changed since the run, so its hold-out is lost. Use --data.")
    return hold_out(images, config["hold_out"], config["seed"])[1], training, "hold-out"
