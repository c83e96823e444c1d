"""What `eval` scores: a checkpoint's model, on the right images, with a record of which those are."""

import contextlib
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from fastcore_at.engine.precision import choose_device
from fastcore_at.errors import InputError
from fastcore_at.kernels.proof import full_precision
from fastcore_at.loaders import Data, has_split, hold_out, open_source, stratified_order
from fastcore_at.loaders.guards import check_fits_in_memory
from fastcore_at.models import plausibility
from fastcore_at.models.checkpoint import Card, find_checkpoint, is_own_model
from fastcore_at.models.loading import open_checkpoint
from fastcore_at.models.normalization import Numbers, choose_normalization
from fastcore_at.options import Count, convert
from fastcore_at.reporting.manifest import MANIFEST
from fastcore_at.training.folder import Run
from fastcore_at.training.identity import model_digest
from fastcore_at.training.relocation import locate, moved_error
from fastcore_at.training.request import IN_MEMORY
from fastcore_at.training.results import stored_results
from fastcore_at.training.splits import as_tensors, conform, in_stratified_order, is_skewed, read_held

logger = logging.getLogger("fastcore_at")


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    images: Data
    places: np.ndarray
    """Where each image is in its split."""
    card: Card | None
    run: Run | None
    """The run whose folder the checkpoint is in."""
    facts: dict[str, Any]
    """For the report."""
    identity: dict[str, Any]
    """Changes with anything that changes the model's function or the images, and with no path."""
    warnings: list[str]


def open_subject(
    source: str | Path,
    *,
    checkpoint: str = "best",
    model: str | None = None,
    normalization: str | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    entry: str | None = None,
    check: bool = True,
    data: str | None = None,
    image_size: int | None = None,
    samples: int | None = None,
    loader: str = "auto",
    device: str = "auto",
) -> Subject:
    samples, where = convert("samples", samples, Count | None), choose_device(device)
    loader = convert("loader", loader, Literal["auto", "torch", "resident"])
    if Path(source, MANIFEST).expanduser().is_file():
        raise InputError(f"{source} is a sweep. Use `fastcore-at report {source}`, or name one of its runs.")
    path = find_checkpoint(source, checkpoint)
    loaded = open_checkpoint(path, model, choose_normalization(normalization, mean, std), entry)
    card, run = loaded.card, Run(path.parent)
    config = _config_of(run, card)
    images, origin, split = (
        _given_data(data, image_size, card, config) if data else _own_data(image_size, card, run, config)
    )
    weights_digest = _digest(loaded.network)
    whole = loaded.whole().to(where)

    warnings = []
    if split == "train":
        warnings.append(f"{origin} is the file that this model trained on, so these scores flatter it.")
    if check and (card is None or not (loaded.name == card.model or is_own_model(card.model))):
        # From the whole set, since a few first images would prove nothing.
        trial = as_tensors(images.take(stratified_order(images.labels, 0)[: plausibility.SAMPLES]))
        with full_precision():
            warnings += plausibility.check_plausible(
                loaded.network, loaded.name, loaded.normalization, *trial
            )
    for warning in warnings:
        logger.warning("%s", warning)

    skipped, places = len(images.skipped), np.arange(len(images))
    skewed = is_skewed(images.labels) or bool(card and card.validation.get("balanced"))
    if samples is not None:
        places = _fair_part(images.labels, samples)
        images = images.take(places)
    if loader == "resident":
        check_fits_in_memory(images.nbytes)
        images = images.load()
    identity = {
        "model": loaded.name,
        "mean": list(loaded.normalization.mean),
        "std": list(loaded.normalization.std),
        "weights_digest": weights_digest,
        "code_digest": model_digest(loaded.network, is_own_model(loaded.name)),
        "data_digest": images.fingerprint(),
    }
    facts = {
        "data": origin,
        "split": split,
        "skipped_files": skipped,
        "skewed_classes": skewed,
        "unfinished": _unfinished(run, config),
        "split_chose_checkpoint": card and path.stem != "last" and card.validation.get("split") == split,
        "checkpoint": str(path),
        "entry": loaded.entry,
        "normalization": str(loaded.normalization),
        **{key: card and getattr(card, key) for key in ("weights", "epoch", "method")},
    }
    return Subject(whole, images, places, card, run if config else None, facts | identity, identity, warnings)


def _unfinished(run: Run, config: dict[str, Any]) -> str | None:
    # A lost log does not stop an evaluation.
    with contextlib.suppress(InputError, OSError):
        if config and (done := len(run.history)) < config["epochs"]:
            return f"{done} of {config['epochs']} epochs"
    return None


def _fair_part(labels: np.ndarray, count: int) -> np.ndarray:
    """The first images, as other projects take them, unless those would leave out whole classes by design."""
    class_by_class = np.count_nonzero(np.diff(labels)) < len(np.unique(labels))
    order = stratified_order(labels, 0) if class_by_class else np.arange(len(labels))
    return np.sort(order[:count])


def _digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _config_of(run: Run, card: Card | None) -> dict[str, Any]:
    """Empty unless the checkpoint is the run's own."""
    if card is None or not run.config_path.exists():
        return {}
    try:
        config = run.config
    except InputError:
        # Beside a lone checkpoint, it is some other program's.
        if run.metrics_path.exists():
            raise
        return {}
    return config if config["identity"]["data"] == card.trained_on else {}


def _given_data(
    source: str, image_size: int | None, card: Card | None, config: dict[str, Any]
) -> tuple[Data, str, str]:
    images = read_held(source, (config.get("image_size") or None) if image_size is None else image_size)
    if card is not None:
        # Before any fingerprint, since training took them of the sets as it had renumbered them.
        images = conform(images, source, tuple(card.shape), card.num_classes, tuple(card.class_names))
        if images.fingerprint() in (card.trained_on, config.get("identity", {}).get("extra_data")):
            return images, source, "train"
    chooser = config.get("identity", {}).get("val_data")
    if chooser and in_stratified_order(images, config["seed"]).fingerprint() == chooser:
        return images, source, "test" if config["select_on"] == "test" else "validation"
    # A lone file does not say which split it is.
    is_test = has_split(source, "test") or source == config.get("test_data")
    return images, source, "test" if is_test else "given"


def _own_data(
    image_size: int | None, card: Card | None, run: Run, config: dict[str, Any]
) -> tuple[Data, str, str]:
    """The run's test set, else its validation set, else its hold-out."""
    if card is None or not config:
        raise InputError("This checkpoint is not in its run's folder, so name the images with --data.")
    if image_size is not None:
        raise InputError(
            "--image-size goes with --data. A run's own images keep the size that it trained at."
        )
    if config["test_data"] not in ("", IN_MEMORY):
        return _named_data("test_data", locate(config["test_data"], run, config), card, run, config)
    training = locate(config["data"], run, config)
    if training != IN_MEMORY and has_split(training, "test"):
        return _named_data("data", training, card, run, config)
    if config["val_data"] not in ("", IN_MEMORY):
        return _named_data("val_data", locate(config["val_data"], run, config), card, run, config)
    if training == IN_MEMORY or "hold_out" not in config:
        raise InputError("This run's images came from memory, so name some with --data.")
    images = open_source(training, image_size=config["image_size"] or None)
    if images.fingerprint() != card.trained_on:
        raise InputError(f"{training} has changed since the run, so its hold-out is lost. Use --data.")
    return hold_out(images, config["hold_out"], config["seed"])[1], training, "hold-out"


def _named_data(key: str, source: str, card: Card, run: Run, config: dict[str, Any]) -> tuple[Data, str, str]:
    """The images of the setting `key`, now at `source`. Moved ones must match what the run knows of them."""
    images, origin, split = _given_data(source, None, card, config | {key: source})
    if source != config[key]:
        scored = {
            result["data_digest"]
            for result in stored_results(run.path)
            if result["data"] in (config[key], source) and result["samples"] == len(images)
        }
        if (scored and images.fingerprint() not in scored) or (key == "val_data" and split != "validation"):
            raise moved_error(config[key])
    return images, origin, split
