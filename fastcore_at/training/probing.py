"""Gives a study the measurements that its plots need. They are stored in each run's folder, and reused."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from fastcore_at.attacks import Threat
from fastcore_at.errors import FastcoreError, InputError
from fastcore_at.evaluation.probes import probe
from fastcore_at.loaders import stratified_order
from fastcore_at.models.checkpoint import find_checkpoint, read_checkpoint, read_tensors, write_tensors
from fastcore_at.plugins import digest
from fastcore_at.reporting.records import Probe, Study, Trial
from fastcore_at.training.results import Place
from fastcore_at.training.splits import as_tensors
from fastcore_at.training.subject import open_subject
from fastcore_at.training.trials import conditions_of

logger = logging.getLogger("fastcore_at")

FOLDER = "probes"


def add_probes(study: Study, checkpoint: str, samples: int, device: str) -> None:
    """For each group's first sound seed, and its first collapsed one."""
    for group in study.groups:
        firsts = {trial.collapse is None: trial for trial in reversed(group.finished)}
        for trial in firsts.values():
            try:
                trial.probe = _probe(trial, checkpoint, samples, device)
            except (FastcoreError, OSError) as error:
                logger.warning("No attack plots for %s: %s", trial.folder, error)
                trial.why_no_probe = str(error).replace(str(trial.folder), trial.folder.name)


def _probe(trial: Trial, checkpoint: str, samples: int, device: str) -> Probe:
    card = read_checkpoint(path := find_checkpoint(trial.folder, checkpoint), facts_only=True)[1]
    # At the eps of training, unless it was only scored at another, as a sweep over eps does.
    trained: tuple[float, Any] = card.eps, card.norm
    scored: list[tuple[float, Any]] = [
        (score.conditions.eps, score.conditions.norm) for score in trial.scores
    ]
    threat = Threat(*(trained if trained in scored or not scored else scored[0]))
    if not threat.eps:
        raise InputError("Its eps is 0.")
    identity = {"checkpoint": digest(path), "eps": threat.eps, "norm": threat.norm, "samples": samples}
    stored = Place.of(trial.folder / FOLDER, checkpoint, identity).result.with_suffix(".safetensors")
    try:
        arrays, facts = read_tensors(stored)
    except (InputError, OSError):
        arrays, facts = _measure(path, threat, samples, device)
        # A read-only run can still be reported.
        with contextlib.suppress(OSError):
            stored.parent.mkdir(exist_ok=True)
            write_tensors(stored, arrays, facts)
    return Probe(
        conditions_of(facts, trial),
        checkpoint,
        facts["curves"],
        facts["warnings"],
        facts["class_names"],
        {name: array.cpu().numpy() for name, array in arrays.items()},
    )


def _measure(
    path: Path, threat: Threat, samples: int, device: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    subject = open_subject(path, device=device)
    # A set may be sorted by class, so its first images would not do.
    images = subject.images.take(stratified_order(subject.images.labels, 0)[:samples])
    logger.warning("Attacking %s on %d images, for the plots.", path, len(images))
    found, arrays = probe(subject.model, *as_tensors(images), threat)
    facts = {key: subject.facts[key] for key in ("data", "split", "data_digest")}
    facts |= {"samples": len(images), "eps": threat.eps, "norm": threat.norm}
    return arrays, facts | found | {"class_names": list(images.class_names or ())}
