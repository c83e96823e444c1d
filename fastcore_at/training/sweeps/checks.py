"""Works out a row's run without training it, so that a mistake shows before any cell starts."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from fastcore_at.engine.layout import probe
from fastcore_at.errors import InputError
from fastcore_at.loaders import has_split
from fastcore_at.methods import Method
from fastcore_at.models import build_model
from fastcore_at.models.checkpoint import is_own_model
from fastcore_at.training.folder import Run, as_stored, check_same_run, stored_config
from fastcore_at.training.identity import model_digest
from fastcore_at.training.job import plan
from fastcore_at.training.request import IN_MEMORY, Request, read_request
from fastcore_at.training.settings import SOURCE_KEYS, Settings
from fastcore_at.training.splits import read_held


@dataclass(frozen=True)
class Preview:
    given: dict[str, Any]
    """Checked keywords for `train`, as JSON holds them, without the seed."""
    settings: Settings
    method: Method
    shape: tuple[int, int, int]
    classes: int
    images: int
    """With the hold-out."""
    test_images: int
    """Those that `eval` will score."""
    forward_flops: int
    """Of one image."""


@contextlib.contextmanager
def naming_row(label: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error} No cell was started.") from None


class Checker:
    """Remembers what rows share: their models and their test sets."""

    def __init__(self) -> None:
        self._models: dict[tuple[object, ...], tuple[str, int]] = {}
        self._test_sizes: dict[str, int] = {}

    def preview(self, keywords: Mapping[str, Any], seed: int, folder: Path | None = None) -> Preview:
        """Refuses what `train` would refuse before its first step, and another run in `folder`."""
        request = read_request({**keywords, "seed": seed, "out": folder}, None)
        _check_portable(request)
        # By the paths that the workers get, so that a warning reads the same here and there.
        request = replace(request, sources={key: request.given[key] for key in request.sources})
        stored = stored_config(Run(folder)) if folder else None
        # For the CPU, so that this process holds no GPU memory.
        job = plan(request, stored or {}, torch.device("cpu"))
        settings, data = job.settings, job.splits.train
        job.method.confidence(data.num_classes)
        digest, flops = self._model_facts(settings.model, data.shape, data.num_classes)
        if folder:
            check_same_run(
                Run(folder), as_stored(job.values(), job.identity | {"model": digest}), job.defaults
            )
        given = {key: value for key, value in request.given.items() if key != "seed"}
        return Preview(
            json.loads(json.dumps(given)),
            settings,
            job.method,
            data.shape,
            data.num_classes,
            len(data) + (job.splits.held_out or 0),
            self._test_size(settings) or len(job.splits.validation),
            flops,
        )

    def _model_facts(self, name: str, shape: tuple[int, int, int], classes: int) -> tuple[str, int]:
        if (key := (name, shape, classes)) not in self._models:
            with torch.random.fork_rng([]):
                model, sample = build_model(name, classes, shape[0]).eval(), torch.zeros(2, *shape)
                probe(model, sample)
                with torch.no_grad(), FlopCounterMode(display=False) as counter:
                    model(sample)
            self._models[key] = model_digest(model, is_own_model(name)), counter.get_total_flops() // 2 or 1
        return self._models[key]

    def _test_size(self, settings: Settings) -> int:
        source = settings.test_data or settings.data
        if source not in self._test_sizes:
            exists = settings.test_data or has_split(source, "test")
            self._test_sizes[source] = len(read_held(source, settings.image_size or None)) if exists else 0
        return self._test_sizes[source]


def _check_portable(request: Request) -> None:
    """Cells run in other processes, which can be handed names only."""
    if request.module is not None:
        raise InputError("Each cell needs a fresh model. Name a function that builds one: MODULE:FACTORY.")
    if IN_MEMORY in (request.given.get(key) for key in SOURCE_KEYS):
        raise InputError("A sweep reads its data from files. Save it as an .npz, or pack it.")
    for key in ("method", "model"):
        if (name := request.given.get(key, "")).startswith("__main__:") or "<locals>" in name:
            raise InputError(f"Other processes cannot import {name}. Define it at the top of a module.")
