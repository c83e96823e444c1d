"""The tuner's choices on disk. An entry only names a candidate, so damage to it costs one more tuning."""

import functools
import hashlib
import os
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from fastcore_at.kernels.fallback import warn_once
from fastcore_at.kernels.operator import describe

_LONGEST_NAME = 200


def cache_folder() -> Path:
    if chosen := os.environ.get("FASTCORE_AT_CACHE"):
        return Path(chosen).expanduser() / "tuning"
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fastcore-at" / "tuning"


@functools.cache
def _software() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    cudnn = torch.backends.cudnn.version() if torch.cuda.is_available() else None
    return f"{torch.__version__} {triton.__version__} {cudnn} {hashlib.sha256(sources).hexdigest()}"


def entry_name(operator: str, args: Sequence[Any]) -> str:
    """One small file a choice, so that processes that tune at once never undo each other's work."""
    device = args[0].device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    # Without the device's number, so that equal GPUs share their choices.
    forms = [describe(arg)[:-1] if isinstance(arg, Tensor) else describe(arg) for arg in args]
    return hashlib.sha256(f"{_software()} {hardware} {operator} {forms}".encode()).hexdigest()


def recall(entry: str, candidates: Collection[str]) -> str | None:
    try:
        path = cache_folder() / entry
        if not path.is_file():
            return None
        with path.open(errors="replace") as file:
            choice = file.read(_LONGEST_NAME)
    except (OSError, RuntimeError):  # The latter: a user with no home folder.
        return None
    if choice in candidates:
        return choice
    warn_once("damaged choices", f"Some choices in {path.parent} are damaged, so they are tuned again.")
    return None


def remember(entry: str, choice: str) -> None:
    try:
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_text(choice)
            draft.replace(folder / entry)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        warn_once(
            "unkept choices",
            f"The tuner cannot keep its choices, so each run tunes again: {error}. "
            "FASTCORE_AT_CACHE names another folder.",
        )
