"""What the caller of `train` asked for, before any default is applied."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastcore_at.errors import InputError
from fastcore_at.loaders import Source
from fastcore_at.loaders.sources import is_built_in
from fastcore_at.methods import Method, find_method, method_name
from fastcore_at.models.checkpoint import OWN_MODULE
from fastcore_at.models.modules import check_module
from fastcore_at.training.config_file import read_settings
from fastcore_at.training.recipes import read_recipe
from fastcore_at.training.settings import SOURCE_KEYS, check_keys, overlay

IN_MEMORY = "<in memory>"


@dataclass(frozen=True)
class Request:
    given: dict[str, Any]
    """Typed settings and method options. Objects stand in them by name."""
    method: type[Method]
    module: nn.Module | None
    sources: dict[str, Source]
    out: Path


def read_given(keywords: Mapping[str, Any], config: str | Path | None) -> dict[str, Any]:
    """Keywords win over the file's settings."""
    return overlay(
        read_settings(config), {key: value for key, value in keywords.items() if value is not None}
    )


def over_recipe(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return overlay(settings, given, find_method(given.get("method", settings["method"])))


def read_request(keywords: Mapping[str, Any], config: str | Path | None) -> Request:
    given = read_given(keywords, config)
    out, stem = given.pop("out", None), ""
    if "recipe" in given:
        recipe = read_recipe(given.pop("recipe"))
        given = over_recipe(recipe.settings_for(given.get("method")), given)
        stem = recipe.name

    method = find_method(given.get("method", "law"))
    given["method"] = method_name(method)
    module = given["model"] if callable(given.get("model")) else None
    if module is not None:
        check_module(module)
        given["model"] = OWN_MODULE
    elif given.get("model") == OWN_MODULE:
        raise InputError("That run trained your own module. Pass it again as model=.")
    if isinstance(given.get("device"), torch.device):
        given["device"] = str(given["device"])

    sources = {key: given[key] for key in SOURCE_KEYS if key in given and not _is_blank(given[key])}
    if "data" not in sources:
        raise InputError("No data was given. Use --data SOURCE, or --ffcv FILE.beton.")
    given |= {key: _location(source) for key, source in sources.items()}
    given = check_keys(method, given)
    if out is None:
        parts = given["method"].rpartition(":")[2], Path(given["data"]).stem, str(given.get("seed", 0))
        out = Path(
            "runs", "-".join(re.sub(r"[^\w.]+", "-", part).strip("-") for part in (stem, *parts) if part)
        )
    return Request(given, method, module, sources, Path(out).expanduser())


def _is_blank(source: object) -> bool:
    return isinstance(source, str) and not source


def _location(source: Source) -> str:
    """Absolute, so that `eval` finds the data from any folder."""
    if not isinstance(source, str | os.PathLike):
        return IN_MEMORY
    path = Path(source).expanduser()
    return str(source) if is_built_in(source) or not path.exists() else str(path.absolute())
