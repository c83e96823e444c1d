"""Checkpoints: safetensors files that say which model they fill."""

import dataclasses
import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fastcore_at.errors import InputError
from fastcore_at.files import check_version, replacing, require
from fastcore_at.loaders.arrays import MAX_CLASSES
from fastcore_at.models.names import is_factory
from fastcore_at.models.normalization import Normalization
from fastcore_at.options import Count, NonNegative, Positive

FORMAT_VERSION = 1
OWN_MODULE = "<your own module>"
_METADATA_KEY = "fastcore_at"
_MOST_IMAGE_VALUES = 2**26
_REMEDY = "Put back a copy, or delete it and run the command that wrote it again."
_SCORES = {
    **{"split": str, "samples": Count, "balanced": bool},
    **{"clean": float, "fgsm": float | None, "pgd-10": float},
}


@dataclass(frozen=True)
class Card:
    """What a checkpoint says of itself."""

    model: str
    model_digest: str
    """Of the file that holds a MODULE:FACTORY."""
    num_classes: Count
    class_names: list[str]
    shape: list[Count]
    mean: list[float]
    std: list[Positive]
    eps: NonNegative
    norm: Literal["linf", "l2"]
    method: str
    trained_on: str
    """The fingerprint of the training file."""
    weights: str = "live"
    epoch: NonNegative = 0
    validation: dict[str, Any] = dataclasses.field(default_factory=dict)


def is_own_model(name: str) -> bool:
    return name == OWN_MODULE or is_factory(name)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    facts = {"format_version": FORMAT_VERSION, **facts}
    checksums = [_facts_checksum(facts), _tensors_checksum(copies)]
    metadata = {_METADATA_KEY: json.dumps({**facts, "checksums": checksums})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(copies, metadata))


def _facts_checksum(facts: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(facts).encode())


def _tensors_checksum(tensors: Mapping[str, Tensor]) -> int:
    """safetensors has none, and would read a flipped bit as a weight."""
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            flat = tensor.as_strided([tensor.numel()], [1])
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum


def _opened(path: Path) -> Any:
    # safetensors calls every file that it cannot open missing, and would wait on a pipe.
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file.")
    path.open("rb").close()
    return safetensors.safe_open(path, "pt")


def read_tensors(path: Path, facts_only: bool = False) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with _opened(path) as file:
            text, names = (file.metadata() or {}).get(_METADATA_KEY), [] if facts_only else file.keys()
            # Copies, so that nothing points into a file that a later save replaces.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is cut short, or is not a safetensors file ({error}). {_REMEDY}") from error
    if text is None:
        raise InputError(f"{path} was not written by fastcore-at, so it does not say what it holds.")
    try:
        facts = json.loads(text)
        # The format allows a file without them.
        of_facts, of_tensors = facts.pop("checksums", (None, None))
        is_whole = of_facts in (None, _facts_checksum(facts))
        version = facts.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        is_whole = False
    if not is_whole or not (facts_only or of_tensors in (None, _tensors_checksum(tensors))):
        raise InputError(f"{path} is damaged: it has changed since it was written. {_REMEDY}")
    check_version(path, version, FORMAT_VERSION)
    return tensors, facts


def is_ours(path: Path) -> bool:
    try:
        with _opened(path) as file:
            return _METADATA_KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def save_checkpoint(path: Path, state: Mapping[str, Tensor], card: Card) -> None:
    write_tensors(path, state, dataclasses.asdict(card))


def read_checkpoint(path: Path, facts_only: bool = False) -> tuple[dict[str, Tensor], Card]:
    state, facts = read_tensors(path, facts_only)
    try:
        card = Card(**facts)
        require(card, Card)
        require(card.validation, _SCORES if card.validation else dict)
    except TypeError:
        raise InputError(
            f"{path} is not a model checkpoint. Use best.safetensors or last.safetensors."
        ) from None
    if not _is_possible(card):
        raise InputError(
            f"{path} describes an impossible model. The limits are {MAX_CLASSES:,} classes "
            f"and {_MOST_IMAGE_VALUES:,} values in an image, with a mean and std that suit it."
        )
    return state, card


def _is_possible(card: Card) -> bool:
    return (
        card.num_classes <= MAX_CLASSES
        and len(card.shape) == 3
        and math.prod(card.shape) <= _MOST_IMAGE_VALUES
        and len(card.mean) == len(card.std) in (0, 1, card.shape[0])
    )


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
