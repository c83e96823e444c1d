"""`train`: from a request to a finished run folder."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcore_at.engine.launcher import joined
from fastcore_at.engine.ranks import Ranks
from fastcore_at.errors import InputError, if_memory_runs_out
from fastcore_at.loaders import Data, Source
from fastcore_at.methods import Method
from fastcore_at.models import build_model
from fastcore_at.models.checkpoint import is_own_model, read_checkpoint
from fastcore_at.options import in_255ths
from fastcore_at.reporting.records import counted
from fastcore_at.training.assembly import Assembly, assemble
from fastcore_at.training.config_file import write_config
from fastcore_at.training.folder import Run, as_stored, check_same_run, locked, stored_config, write_history
from fastcore_at.training.identity import model_digest
from fastcore_at.training.job import Job, device_for, plan
from fastcore_at.training.loop import Loop, scores_text
from fastcore_at.training.progress import Display
from fastcore_at.training.request import Request, read_request
from fastcore_at.training.settings import INCIDENTAL, Settings
from fastcore_at.training.splits import as_tensors

_MOST_REVIEWED = 1000
_MOST_NAMED = 10
_SMALLER_START = "Use a smaller --model or --image-size, or stream the data with --loader torch."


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
    Under torchrun, or once torch.distributed is initialised, all ranks must call this, and train together.
    """
    request = read_request({"method": method, "data": data, "out": out, **settings}, config)
    run, device = Run(request.out), device_for(request)
    with joined(device) as ranks, if_memory_runs_out(_SMALLER_START):
        display = progress if isinstance(progress, Display) else Display(progress and ranks.leads)
        job = plan(request, ranks.lead(lambda: stored_config(run) or {}), device)
        with _own_generators(job.settings.seed, device), _model_for(request, job) as model:
            _train(run, job, model, display, ranks)
        if request.module is not None:
            request.module.load_state_dict(ranks.lead(lambda: read_checkpoint(run.tensors_path("last"))[0]))
    if ranks.leads:
        _say_result(run, display)
    return run


def _say_result(run: Run, display: Display) -> None:
    for name in ("best", "last"):
        if not (path := run.tensors_path(name)).exists():
            display.say(
                f"{path} is gone. Only training again, in another folder, brings it back.", alarm=True
            )
            continue
        scores = (card := read_checkpoint(path)[1]).validation
        balanced = ", class-balanced" if scores.get("balanced") else ""
        display.say(
            f"{name}: {card.weights} weights of epoch {card.epoch:g}, {scores_text(scores)} "
            f"({scores.get('split')}, {scores.get('samples')} images{balanced})"
        )


@contextlib.contextmanager
def _own_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's generators for the run, and give the caller's back after it."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] * on_gpu), torch.cuda.device(device if on_gpu else -1):
        _seed_generators(seed, device)
        yield


def _seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def _model_for(request: Request, job: Job) -> Iterator[nn.Module]:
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


def _train(run: Run, job: Job, model: nn.Module, display: Display, ranks: Ranks) -> None:
    settings, values = job.settings, job.values()
    identity = job.identity | {"model": model_digest(model, is_own_model(settings.model))}
    _check_same_job(ranks, values, identity)
    parts = assemble(job, model, ranks, as_stored(values, identity))
    state = parts.state
    if not ranks.leads:
        # The ranks have built the same model, but must not drop out the same units.
        _seed_generators(settings.seed + (ranks.rank << 24), job.device)
    with contextlib.closing(parts.feeding), contextlib.ExitStack() as lock:

        def open_folder() -> tuple[bool, bool]:
            lock.enter_context(locked(run))
            check_same_run(run, state.config, job.defaults)
            resumes = run.tensors_path("resume").exists()
            if resumes and not run.config_path.exists():
                write_config(run.config_path, values, identity)
            return resumes, not resumes and _has_ended(run, settings)

        def claim_folder() -> None:
            """Only once a step has worked, so that a failed start leaves no run behind."""
            write_config(run.config_path, values, identity)
            write_history(run, state.log.rows)

        resumes, has_ended = ranks.lead(open_folder)
        held_out = functools.partial(_reviewed, job.splits.validation, settings.batch_size // ranks.world)
        loop = Loop(run, settings, state, parts.feeding, parts.card, parts.validator, display, held_out)
        if resumes:
            state.restore(run.tensors_path("resume"))
            loop.mend()
        if has_ended or len(state.log.rows) >= settings.epochs:
            display.say(f"The run in {run.path} is already finished.")
            return
        display.say(_introduction(run, job, parts, ranks))
        if parts.ends_in_softmax:
            display.say(
                "The model ends in a softmax, which weakens the attack. Return the logits.", alarm=True
            )
        loop.train(lambda: ranks.lead(claim_folder))


def _check_same_job(ranks: Ranks, values: dict[str, Any], identity: dict[str, str]) -> None:
    own = {key: values[key] for key in values if key not in INCIDENTAL or key == "capture"}
    first, *others = ranks.each(own | {f"the content of {key}": identity[key] for key in identity})
    for rank, other in enumerate(others, 1):
        if differing := [key for key in first | other if first.get(key) != other.get(key)]:
            raise InputError(f"Ranks 0 and {rank} differ in {', '.join(differing)}. All need the same.")


def _introduction(run: Run, job: Job, parts: Assembly, ranks: Ranks) -> str:
    settings, splits, engine, phases = (
        job.settings,
        job.splits,
        parts.state.engine,
        parts.feeding.timetable.phases,
    )
    extra = f" and {len(splits.extra)} extra, {settings.extra_share:.0%} of a batch" if splits.extra else ""
    lines = [
        f"{settings.method} on {settings.model}, preset {settings.preset}, "
        f"eps {in_255ths(job.method.eps)} ({job.method.norm}), augmentation: {phases[-1].augmentation}"
        f"{', inputs standardised inside the model' if settings.mean else ''}",
        f"{len(splits.train)} training images of {'x'.join(map(str, splits.train.shape))}{extra}, "
        + _classes_text(splits.train, parts.outputs),
        f"{counted(settings.epochs, 'epoch')}{_attack_text(job.method)}, {settings.schedule} schedule, "
        f"lr {settings.lr:g}, {engine.precision} on {job.device}",
        f"loader {parts.loader}" + (f"; {job.skipped} unreadable files skipped" if job.skipped else ""),
    ]
    if ranks.joined:
        lines.append(f"ranks: {ranks.world}, each with {settings.batch_size // ranks.world} of a batch")
    lines += [
        f"epochs {phase.epochs.start + 1} to {phase.epochs.stop}: "
        f"{phase.image_size or splits.train.shape[1]} pixels, batches of {phase.order.batch_size}"
        for phase in phases
        if len(phases) > 1
    ]
    some = f"{settings.val_samples} of the " * (settings.val_samples != len(splits.validation))
    often = "once, at the end" if settings.validations == 1 else f"{settings.validations} times"
    lines += [
        f"best is chosen on {some}{len(splits.validation)} {splits.validation_name} images, "
        f"validated {often}",
        f"resuming {run.path} at step {engine.steps}" if engine.steps else f"writing to {run.path}",
    ]
    return "\n".join(lines)


def _attack_text(method: Method) -> str:
    offered = method.option_types()
    if "step_scale" not in offered:
        return ""
    size = in_255ths(method.step_scale * method.eps)
    if "steps" not in offered:
        return f", attack step size {size}"
    return f", {counted(method.options()['steps'], 'attack step')} of {size}"


def _classes_text(data: Data, outputs: int) -> str:
    names = data.class_names or ()
    shown = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    spare = f", but the model has {outputs} outputs" * (outputs > data.num_classes)
    return f"{data.num_classes} classes{f' ({shown})' * bool(names)}{spare}"


def _reviewed(data: Data, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The batches that a method may look at after an epoch."""
    count = min(len(data), _MOST_REVIEWED)
    return (as_tensors(data.take(slice(first, min(first + size, count)))) for first in range(0, count, size))


def _has_ended(run: Run, settings: Settings) -> bool:
    """A finished run stays finished when its large resume state has been deleted, and either of these."""
    if run.tensors_path("last").exists() and run.last.epoch == settings.epochs and run.last.validation:
        return True
    return run.metrics_path.exists() and len(run.history) == settings.epochs
