"""`train`: from a request to a finished run folder."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at import plugins
from fastcore_at.engine.engine import Engine
from fastcore_at.engine.layout import probe
from fastcore_at.engine.options import Extent
from fastcore_at.engine.precision import choose_device, choose_precision
from fastcore_at.errors import InputError
from fastcore_at.loaders import ImageSet, Source, check_labels, read_source
from fastcore_at.loaders.resident import Augmentation, ResidentFeed, batch_sizes
from fastcore_at.loaders.sources import source_name
from fastcore_at.methods import METHODS, Method
from fastcore_at.models import build_model
from fastcore_at.models.checkpoint import Card, is_own_model, read_checkpoint, with_normalization
from fastcore_at.models.zoo import is_factory
from fastcore_at.options import in_255ths
from fastcore_at.training import validation
from fastcore_at.training.config_file import write_config
from fastcore_at.training.folder import Run, check_same_run, locked, stored_config, write_history
from fastcore_at.training.identity import code_digest, model_digest
from fastcore_at.training.loop import Loop, scores_text
from fastcore_at.training.progress import Display
from fastcore_at.training.request import Request, read_request
from fastcore_at.training.settings import Settings, resolve
from fastcore_at.training.splits import Splits, as_tensors, split
from fastcore_at.training.state import State

_MOST_REVIEWED = 1000


@dataclasses.dataclass(frozen=True)
class _Job:
    settings: Settings
    method: Method
    splits: Splits
    device: torch.device
    identity: dict[str, str]


def train(
    method: str | type[Method] | None = None,
    data: Source | None = None,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool | Display = True,
    **settings: Any,
) -> Run:
    """Train, or resume the run in `out`. A finished run is left alone.

    `settings` are training settings and the method's options; they win over those in the TOML file `config`.
    `model` may be your own nn.Module, which ends with the run's last weights.
    """
    request = read_request({"method": method, "data": data, "out": out, **settings}, config)
    run, display = Run(request.out), progress if isinstance(progress, Display) else Display(progress)
    job = _plan(request, stored_config(run) or {})
    with _own_generators(job.settings.seed, job.device), _model_for(request, job) as model:
        _train(run, job, model, display)
    if request.module is not None:
        request.module.load_state_dict(read_checkpoint(run.tensors_path("last"))[0])
    for name, card in (("best", run.best), ("last", run.last)):
        scores = card.validation
        balanced = ", class-balanced" if scores["balanced"] else ""
        display.say(
            f"{name}: {card.weights} weights of epoch {card.epoch:g}, {scores_text(scores)} "
            f"({scores['split']}, {scores['samples']} images{balanced})"
        )
    return run


def _plan(request: Request, stored: dict[str, Any]) -> _Job:
    given = {key: value for key, value in request.given.items() if value != "auto"}
    on_gpu = [p.device for p in request.module.parameters() if p.is_cuda] if request.module else []
    device = choose_device(given.get("device", on_gpu[0] if on_gpu else "auto"))
    data = read_source(request.sources["data"], image_size=given.get("image_size") or None)
    check_labels(data, source_name(request.sources["data"]))
    identity = {"data": data.fingerprint()}

    # What follows from the device or the file's name stays as the run began.
    given = {
        key: stored[key]
        for key in ("preset", "precision", "val_samples", "validations", "watch_samples")
        if key in stored
    } | given
    settings, method = resolve(request.method, given, given.get("preset", data.kind or "generic"), data.shape)
    splits = split(data, identity["data"], request.sources, settings)
    if len(splits.train) < 2:
        raise InputError(f"Training needs more than {len(data)} images.")
    settings = dataclasses.replace(
        settings,
        precision=choose_precision(settings.precision, device),  # type: ignore[arg-type]
        hold_out=splits.held_out,
    )
    if splits.held_out is None:
        identity["val_data"] = splits.validation.fingerprint()
    if request.method not in METHODS.values():
        identity["method"] = code_digest([request.method])
    return _Job(validation.plan(settings, method, splits, device), method, splits, device, identity)


@contextlib.contextmanager
def _own_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's generators for the run, and give the caller's back after it."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] * on_gpu), torch.cuda.device(device if on_gpu else -1):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        yield


@contextlib.contextmanager
def _model_for(request: Request, job: _Job) -> Iterator[nn.Module]:
    """A user's module goes back to its device, mode and own memory afterwards."""
    data = job.splits.train
    if (module := request.module) is None:
        yield build_model(job.settings.model, data.num_classes, data.shape[0]).to(job.device)
        return
    home, training = next(module.parameters(), torch.empty(0)).device, module.training
    try:
        # A model that is already training may have frozen layers on purpose.
        yield (module if training else module.train()).to(job.device)
    finally:
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.detach().to(home, copy=True).contiguous()
        if not training:
            module.eval()


def _assemble(job: _Job, model: nn.Module) -> tuple[State, Card, validation.Validator]:
    settings, data = job.settings, job.splits.train
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError("The model has no weights to train.")
    sample = as_tensors(data.take(slice(2)))[0].to(job.device, trainable[0].dtype)
    layout, classes = probe(model, sample)
    if classes < data.num_classes:
        raise InputError(f"The labels go up to {data.num_classes - 1}, but the model has {classes} outputs.")
    for weight in (parameter for parameter in model.parameters() if parameter.ndim == 4):
        weight.data = weight.detach().to(memory_format=layout)

    card = _card(job, data, classes)
    validator = validation.Validator(model, card, job.splits, settings, job.method)
    optimizer: torch.optim.Optimizer
    if settings.optimizer == "adamw":
        optimizer = torch.optim.AdamW(trainable, weight_decay=settings.weight_decay, fused=True)
    else:
        optimizer = torch.optim.SGD(
            trainable,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=settings.nesterov,
        )
    batches = batch_sizes(len(data), settings.batch_size)
    extent = Extent(samples=len(data), batches_per_epoch=len(batches), epochs=settings.epochs)
    engine = Engine(with_normalization(model, card), optimizer, job.method, settings, settings.seed, extent)
    engine.begin(sample, batches[0], int(settings.pad))
    feed = ResidentFeed(data, _augmentation(settings), job.device, sample.dtype, layout)
    return State(model, optimizer, engine, feed), card, validator


def _augmentation(settings: Settings) -> Augmentation:
    return Augmentation(
        int(settings.pad), settings.flip, int(settings.cutout), settings.fill, settings.auto_augment
    )


def _train(run: Run, job: _Job, model: nn.Module, display: Display) -> None:
    settings, method, data = job.settings, job.method, job.splits.train
    state, card, validator = _assemble(job, model)
    engine = state.engine
    values = dataclasses.asdict(settings) | method.options()
    values = {"method": settings.method, "model": settings.model, "data": settings.data} | values
    identity = job.identity | {"model": model_digest(model, is_own_model(settings.model))}
    with locked(run):
        check_same_run(run, values, identity)
        if run.tensors_path("resume").exists():
            state.restore(run.tensors_path("resume"))
        elif run.metrics_path.exists() and len(run.history) == settings.epochs and _has_ended(run, settings):
            state.log.rows = run.history
        if len(state.log.rows) == settings.epochs:
            display.say(f"The run in {run.path} is already finished.")
            return
        display.say(
            f"{settings.method} on {settings.model}, preset {settings.preset}, "
            f"eps {in_255ths(method.eps)} ({method.norm}), augmentation: {_augmentation(settings)}"
            f"{', inputs standardised inside the model' if settings.mean else ''}\n"
            f"{len(data)} training images, {settings.epochs} epochs, {settings.schedule} schedule, "
            f"lr {settings.lr:g}, {engine.precision} on {job.device}\n"
            f"best is chosen on {settings.val_samples} {job.splits.validation_name} images, "
            f"after {settings.validations} of the epochs\n"
            + (f"resuming {run.path} at step {engine.steps}" if engine.steps else f"writing to {run.path}")
        )

        def claim_folder() -> None:
            """Only once a step has worked, so that a failed start does not tie the folder to its settings."""
            write_config(run.config_path, values, identity)
            write_history(run, state.log.rows)

        held_out = functools.partial(_reviewed, job.splits.validation, settings.batch_size)
        Loop(run, settings, state, card, validator, display, held_out).train(claim_folder)


def _reviewed(data: ImageSet, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The batches that a method may look at after an epoch."""
    count = min(len(data), _MOST_REVIEWED)
    return (as_tensors(data.take(slice(first, min(first + size, count)))) for first in range(0, count, size))


def _has_ended(run: Run, settings: Settings) -> bool:
    """A finished run stays finished when its large resume state has been deleted."""
    return (
        run.tensors_path("last").exists() and run.last.epoch == settings.epochs and bool(run.last.validation)
    )


def _card(job: _Job, data: ImageSet, classes: int) -> Card:
    settings = job.settings
    source = plugins.local_source(settings.model) if is_factory(settings.model) else None
    return Card(
        model=settings.model,
        model_digest=plugins.digest(source) if source else "",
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
