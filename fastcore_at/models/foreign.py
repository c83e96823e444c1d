"""Reads the weights out of other projects' files, and runs nothing that they hold."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fastcore_at.errors import InputError, is_out_of_memory

# Training scripts store these beside the weights. They are skipped, never built.
_BYSTANDERS = (
    "argparse.Namespace",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
# By a member that only such an archive has.
_PROGRAMS = {"constants.pkl": "TorchScript", "archive_format": "a torch.export program"}
# Weights hardly compress, and few are shared between layers.
_MOST_GROWTH, _SPARE_BYTES = 20, 2**26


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
        return _checked(path, content), None
    if entry is None and len(nested) == 1:
        (entry,) = nested
    if entry in nested:
        return _checked(path, nested[entry]), entry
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


def _checked(path: Path, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in state.items():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            raise InputError(f"{path} holds {name} as a sparse, nested, quantised or meta tensor.")
    # With strides of 0, a few bytes stand for a tensor of any size.
    _check_size(path, sum(tensor.nbytes for tensor in state.values()))
    return dict(state)


def _check_size(path: Path, claimed: int) -> None:
    if claimed > _MOST_GROWTH * (size := path.stat().st_size) + _SPARE_BYTES:
        raise InputError(f"{path} claims to hold {claimed:,} bytes, over {_MOST_GROWTH} times its {size:,}.")


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    _check_size(path, sum(member.file_size for member in members))
    for member in members:
        if kind := _PROGRAMS.get(member.filename.partition("/")[2]):
            raise _holding_code(path, kind)


def _holding_code(path: Path, kind: str) -> InputError:
    advice = "Save the weights alone: torch.save(model.state_dict(), PATH)."
    if kind == _PROGRAMS["archive_format"]:
        advice = "Name the run or the checkpoint that it was exported from."
    return InputError(f"{path} holds code ({kind}), which is never run from a file. {advice}")


def _read(path: Path) -> Any:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        start = file.read(9)
        file.seek(0)
        try:
            if start.startswith(b"PK\3\4"):
                _check_archive(path)
            elif start[8:] == b"{":
                return safetensors.torch.load(file.read())
            with torch.serialization.safe_globals([(_Skipped, name) for name in _BYSTANDERS]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except InputError:
            raise
        # An unpickler raises almost anything on a damaged file.
        except Exception as error:
            # At the file's end, the name may be an allowed one that was cut.
            if (code := re.search(r"GLOBAL (\S+)", str(error))) and file.read(1):
                raise _holding_code(path, code[1]) from None
            if is_out_of_memory(error):
                raise InputError(f"{path} asks for more memory than there is. Is it damaged?") from None
            raise InputError(
                f"{path} is cut short, or is not a safetensors file or a PyTorch checkpoint."
            ) from error
