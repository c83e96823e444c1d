"""Scores a stored run or checkpoint, and stores the result with how it was obtained."""

import dataclasses
import datetime
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fastcore_at
from fastcore_at.attacks import DEFAULT_EPS
from fastcore_at.engine.launcher import joined, own_device
from fastcore_at.engine.ranks import Ranks
from fastcore_at.errors import InputError, if_memory_runs_out
from fastcore_at.evaluation import Progress, attack_names, evaluate, reference
from fastcore_at.evaluation.names import REFERENCE
from fastcore_at.evaluation.protocol import Protocol, read_protocol
from fastcore_at.models.checkpoint import Card
from fastcore_at.options import convert_all, option_types
from fastcore_at.training import results
from fastcore_at.training.images import for_scoring
from fastcore_at.training.interrupts import TERMINATIONS, Stopped, deferred_signals
from fastcore_at.training.subject import Subject, open_subject

logger = logging.getLogger("fastcore_at")


def assess(
    source: str | Path,
    attacks: str,
    *,
    out: Path | None = None,
    save_examples: Path | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> dict[str, Any]:
    """The scores, with how they were obtained. The same call again resumes an unfinished evaluation.

    `options` are those of `open_subject` and of `evaluate`. eps and the norm default to those of training.
    Under torchrun the ranks divide the samples, and rank 0 stores the result.
    """
    device = own_device(options.pop("device", "auto"))
    with joined(device) as ranks, if_memory_runs_out("Lower --batch-size, or --samples."):
        return _assess(
            source, attacks, out, save_examples, on_progress, {**options, "device": str(device)}, ranks
        )


def _assess(
    source: str | Path,
    attacks: str,
    out: Path | None,
    save_examples: Path | None,
    on_progress: Callable[[Progress], None],
    options: dict[str, Any],
    ranks: Ranks,
) -> dict[str, Any]:
    names, kinds = attack_names(attacks), option_types(Protocol)
    given = {key: value for key in kinds if (value := options.pop(key, None)) is not None}
    given = convert_all(given, kinds)
    citation = reference.describe() if REFERENCE in names else None
    if save_examples is not None:
        if names == ["clean"]:
            raise InputError("clean finds no examples to save. Name an attack with --attacks.")
        results.check_examples_path(save_examples := save_examples.expanduser())
    subject = open_subject(source, **options)
    given = training_threat(subject.card, given.get("norm")) | given
    protocol = dataclasses.asdict(read_protocol(given, math.prod(subject.images.shape)))

    # Verdicts do not depend on the batch size, so a run that ran out of memory resumes with a smaller one.
    settings = {key: value for key, value in protocol.items() if key != "batch_size"}
    settings |= {"attacks": sorted(names), "reference": citation}
    if any(other != subject.identity | settings for other in ranks.each(subject.identity | settings)):
        raise InputError("The ranks were given different weights, images or options. All need the same.")
    place = _place(subject, out, settings)
    if keep := save_examples is not None:
        results.make_writable(save_examples.parent)
    if place and place.progress(keep).exists():
        logger.warning("Resuming from %s.", place.progress(keep))
    # Ctrl-C needs no help: the evaluation saves its progress on any exception.
    with deferred_signals(logger.warning, TERMINATIONS) as signals:

        def show(progress: Progress) -> None:
            if signals:
                raise Stopped("Stopped and saved. The same command goes on." if place else "Stopped.")
            on_progress(progress)

        result = evaluate(
            subject.model,
            *for_scoring(subject.images),
            names,
            **protocol,
            keep_examples=keep,
            resume=place.progress(keep) if place else None,
            on_progress=show,
            ranks=ranks,
        )
    report = {
        "format_version": results.FORMAT_VERSION,
        **result.to_dict(),
        **subject.facts,
        "warnings": [*subject.warnings, *result.warnings],
        "examples": save_examples and str(save_examples),
        "stored": place and str(place.result),
        "version": fastcore_at.__version__,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
    }
    # No rank may still be writing its progress when those files are removed.
    ranks.most(0)
    try:
        if save_examples is not None and ranks.leads:
            results.save_examples(save_examples, result, subject.places, report)
        if place and ranks.leads:
            place.finish(report)
    except OSError:
        # They may have taken hours, and a full disk has not kept the progress either.
        scores = ", ".join(f"{name} {score:.2f}%" for name, score in result.accuracy.items())
        logger.warning("These scores could not be stored: %s", scores)
        raise
    return report


def training_threat(card: Card | None, norm: str | None) -> dict[str, Any]:
    """The norm and eps of training. In another norm, or for another project's file, the usual eps."""
    if card is not None and norm in (None, card.norm):
        return {"norm": card.norm, "eps": card.eps}
    return {"norm": norm or "linf", "eps": DEFAULT_EPS[norm or "linf"]}


def _place(subject: Subject, out: Path | None, settings: dict[str, Any]) -> results.Place | None:
    """None if the usual folder is read-only, which must not stop anyone from scoring a run."""
    folder = out.expanduser() if out else (subject.run.path if subject.run else Path()) / results.FOLDER
    try:
        results.make_writable(folder)
    except OSError as error:
        problem = f"Cannot write to {folder}: {error.strerror}."
        if out:
            raise InputError(problem) from error
        logger.warning("%s The result will not be stored, and cannot resume. Give --out DIR.", problem)
        return None
    label = f"{Path(subject.facts['checkpoint']).stem[:40]}-{subject.facts['split']}"
    return results.Place.of(folder, label, subject.identity | settings)
