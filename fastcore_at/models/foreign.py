"""Reads the weights out of other projects' files, and runs nothing that they hold."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fastcore_at.errors import InputError

# Training scripts store these beside the weights. They are skipped, never built.
_BYSTANDERS = (
    "argparse.Namespace",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


class _Skipped:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_weights(path: Path, entry: str | None = None) -> tuple[dict[str, Tensor], str | None]:
    """The file's state dict, and the entry that holds it if it is not bare."""
    content = _read(path)
    content = content if isinstance(content, Mapping) else {}
    nested = {str(name): value for name, value in content.items() if _is_state(value)}
    if entry is None and _is_state(content):
        return dict(content), None
    if entry is None and len(nested) == 1:
        (entry,) = nested
    if entry in nested:
        return dict(nested[entry]), entry
    if nested:
        raise InputError(
            f"{path} holds weights under {' and '.join(map(repr, nested))}. "
            "Choose with --entry, or entry= in Python."
        )
    raise InputError(f"{path} holds no state dict{'' if entry is None else f' under {entry!r}'}.")


def _is_state(value: object) -> bool:
    if not isinstance(value, Mapping) or not value:
        return False
    return all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in value.items())


def _read(path: Path) -> Any:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        is_safetensors = file.read(9)[8:] == b"{"
        file.seek(0)
        try:
            if is_safetensors:
                return safetensors.torch.load(file.read())
            with torch.serialization.safe_globals([(_Skipped, name) for name in _BYSTANDERS]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        # An unpickler raises almost anything on a damaged file.
        except Exception as error:
            if code := re.search(r"GLOBAL (\S+)|(TorchScript)", str(error)):
                raise InputError(
                    f"{path} holds code ({code[1] or code[2]}), which is never run from a file. "
                    "Save the weights alone: torch.save(model.state_dict(), PATH)."
                ) from None
            raise InputError(
                f"{path} is cut short, or is not a safetensors file or a PyTorch checkpoint."
            ) from error
