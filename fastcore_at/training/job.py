"""From a request to all that a run is: its settings, method, images and identity."""

import dataclasses
from typing import Any

import torch

from fastcore_at.engine.launcher import own_device
from fastcore_at.engine.precision import choose_precision
from fastcore_at.errors import InputError
from fastcore_at.loaders import check_labels, open_source
from fastcore_at.loaders.sources import source_name
from fastcore_at.methods import METHODS, Method
from fastcore_at.models.names import is_factory
from fastcore_at.plugins import import_named
from fastcore_at.training import validation
from fastcore_at.training.identity import code_digest
from fastcore_at.training.presets import image_size_for
from fastcore_at.training.request import Request
from fastcore_at.training.settings import Settings, resolve
from fastcore_at.training.splits import Splits, split

# What follows from the device or the file's name stays as the run began.
_KEPT = ("preset", "precision", "val_samples", "validations", "watch_samples")


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Settings
    method: Method
    splits: Splits
    device: torch.device
    identity: dict[str, str]
    skipped: int
    """Unreadable files that were left out."""
    defaults: dict[str, Any]
    """What a run had that was written before a setting existed."""

    def values(self) -> dict[str, Any]:
        first = {key: getattr(self.settings, key) for key in ("method", "model", "data")}
        return first | dataclasses.asdict(self.settings) | self.method.options()


def device_for(request: Request) -> torch.device:
    on_gpu = [p.device for p in request.module.parameters() if p.is_cuda] if request.module else []
    name = request.given.get("device", "auto")
    return own_device(on_gpu[0] if on_gpu and name == "auto" else name)


def plan(request: Request, stored: dict[str, Any], device: torch.device) -> Job:
    asked = {key: value for key, value in request.given.items() if value != "auto"}
    source, given = request.sources["data"], {key: stored[key] for key in _KEPT if key in stored} | asked
    data = open_source(source, image_size=image_size_for(given))
    check_labels(data, source_name(source))
    preset = given.get("preset", data.kind or "generic")
    settings, method = resolve(request.method, given, preset, data.shape)
    if (size := settings.image_size) and data.shape[1:] != (size, size):
        # Only the data could name the preset that asks for this size.
        data = open_source(source, image_size=size)
        settings, method = resolve(request.method, given, preset, data.shape)
    identity = {"data": data.fingerprint()}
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
    if splits.extra is not None:
        identity["extra_data"] = splits.extra.fingerprint()
    if request.method not in METHODS.values():
        identity["method"] = code_digest([request.method])
    if is_factory(settings.model):
        identity["factory"] = code_digest([import_named(settings.model)])
    settings = validation.plan(settings, method, splits, device)
    defaults = {
        # A default of None stands for whatever is worked out.
        key.name: getattr(owner, key.name) if key.default is None and key.name not in asked else key.default
        for owner in (settings, method)
        for key in dataclasses.fields(owner)
    }
    skipped = len(data.skipped) + (len(splits.extra.skipped) if splits.extra else 0)
    return Job(settings, method, splits, device, identity, skipped, defaults)
