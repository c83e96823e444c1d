"""Builds the parts of a run round its model: optimiser, engine, feed and validator."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fastcore_at.engine.engine import Engine
from fastcore_at.engine.layout import probe
from fastcore_at.engine.muon import Muon
from fastcore_at.engine.options import Extent
from fastcore_at.engine.ranks import Ranks
from fastcore_at.errors import InputError
from fastcore_at.loaders import Data
from fastcore_at.loaders.feeds import Choice, choose_loader, open_feed
from fastcore_at.loaders.training_feed import TrainingFeed
from fastcore_at.models import evaluating
from fastcore_at.models.checkpoint import Card, is_own_model, with_normalization
from fastcore_at.models.initialization import start_as_identity, whiten_stem
from fastcore_at.models.names import is_factory
from fastcore_at.models.trust import trust
from fastcore_at.training.feeding import Feeding
from fastcore_at.training.job import Job
from fastcore_at.training.settings import Settings
from fastcore_at.training.splits import as_tensors
from fastcore_at.training.state import State
from fastcore_at.training.timetable import Phase, Timetable
from fastcore_at.training.validation import Validator

_WHITENING_IMAGES = 512


@dataclass(frozen=True)
class Assembly:
    state: State
    feeding: Feeding
    loader: Choice
    card: Card
    validator: Validator
    outputs: int
    ends_in_softmax: bool


def assemble(job: Job, model: nn.Module, ranks: Ranks, config: dict[str, Any]) -> Assembly:
    settings, data, extra = job.settings, job.splits.train, job.splits.extra
    timetable = Timetable(settings, job.splits, job.method.updates_per_batch(), ranks)
    last = timetable.phases[-1]
    loader = choose_loader(settings.loader, data, last.augmentation, job.device, extra)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError("The model has no weights to train.")
    sample = as_tensors(data.take(slice(2)))[0].to(job.device, trainable[0].dtype)
    layout, classes = probe(model, sample)
    if classes < data.num_classes:
        raise InputError(f"The labels go up to {data.num_classes - 1}, but the model has {classes} outputs.")
    for size in filter(None, (phase.image_size for phase in timetable.phases)):
        probe(model, sample.new_zeros(*sample.shape[:2], size, size))
    softmax = is_own_model(settings.model) and _gives_probabilities(model, sample)
    _initialize(model, job)
    for weight in (parameter for parameter in model.parameters() if parameter.ndim == 4):
        weight.data = weight.detach().to(memory_format=layout)

    card = _card(job, data, classes)
    validator = Validator(model, card, job.splits, settings, job.method, ranks)
    optimizer, whole = _optimizer(model, settings), with_normalization(model, card)
    extent = Extent(samples=last.order.total, batches_per_epoch=len(last.order.sizes), epochs=settings.epochs)
    engine = Engine(whole, optimizer, job.method, settings, settings.seed, extent, ranks)
    engine.begin(sample, last.order.sizes[0], int(settings.pad))
    keeps_images = any(isinstance(t, torch.Tensor) and t.ndim > 2 for t in engine.method_state.values())
    if len(timetable.phases) > 1 and keeps_images:
        raise InputError(f"{settings.method} keeps images between steps, so it cannot train in phases.")

    def open_for(phase: Phase) -> TrainingFeed:
        return open_feed(
            *(loader.name, data, phase.order, phase.augmentation, job.device),
            image_size=phase.image_size,
            extra=extra,
            dtype=sample.dtype,
            layout=layout,
        )

    state = State(model, optimizer, engine, timetable.total, config, job.defaults)
    return Assembly(state, Feeding(timetable, engine, open_for), loader, card, validator, classes, softmax)


def _gives_probabilities(model: nn.Module, sample: torch.Tensor) -> bool:
    # A model that draws random numbers must not move the run's.
    with torch.no_grad(), evaluating(model), torch.random.fork_rng([sample.device] * sample.is_cuda):
        outputs = model(sample.clone(memory_format=torch.contiguous_format))
    return bool(outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() <= 1e-5)


def _initialize(model: nn.Module, job: Job) -> None:
    if job.settings.dirac:
        start_as_identity(model)
    if job.settings.whiten:
        data, method = job.splits.train, job.method
        images, _ = as_tensors(data.take(slice(None, None, -(-len(data) // _WHITENING_IMAGES))))
        whiten_stem(
            model, images, method.eps if method.norm == "linf" else method.eps / images[0].numel() ** 0.5
        )


def _optimizer(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    norms = (module for module in model.modules() if isinstance(module, _NormBase))
    spared = set() if settings.decay_norms else {p for norm in norms for p in norm.parameters()}
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": members, "weight_decay": 0.0 if is_spared else settings.weight_decay}
        for is_spared in (False, True)
        if (members := [parameter for parameter in trainable if (parameter in spared) == is_spared])
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    if settings.optimizer == "muon":
        return Muon(groups, filter_rate=settings.filter_rate)
    return torch.optim.SGD(groups, momentum=settings.momentum, nesterov=settings.nesterov)


def _card(job: Job, data: Data, classes: int) -> Card:
    settings = job.settings
    return Card(
        model=settings.model,
        model_digest=trust(settings.model),
        num_classes=data.num_classes if is_factory(settings.model) else classes,
        class_names=list(data.class_names or ()),
        shape=list(data.shape),
        mean=list(settings.mean),
        std=list(settings.std),
        eps=job.method.eps,
        norm=job.method.norm,
        method=settings.method,
        trained_on=job.identity["data"],
        validation={"split": job.splits.validation_name, "samples": settings.val_samples},
    )
