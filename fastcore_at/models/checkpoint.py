"""Checkpoints: safetensors files that say which model they fill."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fastcore_at import plugins
from fastcore_at.errors import InputError
from fastcore_at.files import check_version, replacing
from fastcore_at.models.normalization import Normalization
from fastcore_at.models.zoo import is_factory

FORMAT_VERSION = 1
OWN_MODULE = "<your own module>"
_METADATA_KEY = "fastcore_at"


@dataclass(frozen=True)
class Card:
    """What a checkpoint says of itself."""

    model: str
    model_digest: str
    """Of the file that holds a MODULE:FACTORY."""
    num_classes: int
    class_names: list[str]
    shape: list[int]
    mean: list[float]
    std: list[float]
    eps: float
    norm: str
    method: str
    trained_on: str
    """The fingerprint of the training file."""
    weights: str = "live"
    epoch: float = 0
    validation: dict[str, Any] = dataclasses.field(default_factory=dict)


def is_own_model(name: str) -> bool:
    return name == OWN_MODULE or is_factory(name)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    metadata = {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **facts})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(copies, metadata))


def read_tensors(path: Path, facts_only: bool = False) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {})[_METADATA_KEY])
            check_version(path, facts.pop("format_version"), FORMAT_VERSION)
            names = [] if facts_only else file.keys()
            # Copies, so that nothing points into a file that a later save replaces.
            return {name: file.get_tensor(name).clone() for name in names}, facts
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is cut short, or is not a safetensors file: {error}") from error
    except KeyError:
        raise InputError(
            f"{path} was not written by fastcore-at, so it does not say what it holds."
        ) from None


def is_ours(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _METADATA_KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def save_checkpoint(path: Path, state: Mapping[str, Tensor], card: Card) -> None:
    write_tensors(path, state, dataclasses.asdict(card))


def read_checkpoint(path: Path, facts_only: bool = False) -> tuple[dict[str, Tensor], Card]:
    state, facts = read_tensors(path, facts_only)
    try:
        return state, Card(**facts)
    except TypeError:
        raise InputError(
            f"{path} is not a model checkpoint. Use best.safetensors or last.safetensors."
        ) from None


def find_checkpoint(source: str | Path, which: str = "best") -> Path:
    """`source` itself, or that checkpoint of the run in the folder `source`."""
    if which not in ("best", "last"):
        raise InputError(f"checkpoint must be best or last, not {which!r}.")
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{path}: no such run or checkpoint.")
    if path.is_dir() and not (path := path / f"{which}.safetensors").exists():
        raise InputError(
            f"{path.parent} holds no {which} checkpoint: it is not a run, or has not got that far."
        )
    return path


def with_normalization(model: nn.Module, card: Card) -> nn.Module:
    return Normalization(tuple(card.mean), tuple(card.std)).around(model)


def trusted_name(path: Path, card: Card) -> str:
    """A checkpoint is data: it may only name code that is yours, and unchanged since it trained."""
    if card.model == OWN_MODULE:
        raise InputError(
            f"{path} was trained from your own module. Pass model=MODULE or --model MODULE:FACTORY."
        )
    if is_factory(card.model):
        source = plugins.local_source(card.model)
        came_with_it = source is not None and path.resolve().parent in source.resolve().parents
        if source is None or came_with_it or plugins.digest(source) != card.model_digest:
            raise InputError(
                f"{path} was trained with {card.model}, which is not in the working folder as it was then. "
                f"To import and run that code, pass --model {card.model}, or model= in Python."
            )
    return card.model
