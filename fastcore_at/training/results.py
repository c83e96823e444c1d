"""The files of an evaluation: its result, its progress while unfinished, and its examples."""

import glob
import hashlib
import itertools
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore_at.errors import InputError
from fastcore_at.evaluation import Evaluation
from fastcore_at.files import check_version, parsing, require, write_text
from fastcore_at.models.checkpoint import is_ours, read_tensors, write_tensors

FORMAT_VERSION = 1
FOLDER = "evaluations"
_IN_EVERY_RESULT = {
    **dict.fromkeys(("date", "data", "data_digest", "split", "norm"), str),
    **{"samples": int, "eps": float, "step_size": float, "accuracy": dict[str, float]},
    **{"titles": dict[str, str], "warnings": list[str]},
}


@dataclass(frozen=True)
class Place:
    """One evaluation's files. Their name holds a hash of all that decides its scores, so others coexist."""

    folder: Path
    stem: str

    @classmethod
    def of(cls, folder: Path, label: str, identity: Mapping[str, Any]) -> "Place":
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        return cls(folder, f"{label}-{digest[:16]}")

    @property
    def result(self) -> Path:
        return self.folder / f"{self.stem}.json"

    def progress(self, with_examples: bool) -> Path:
        return self.folder / f".{self.stem}{'.examples' * with_examples}.progress"

    def finish(self, report: Mapping[str, Any]) -> None:
        write_text(self.result, json.dumps(report, indent=1) + "\n")
        # Also what a killed write left.
        for leftover in self.folder.glob(f".*{glob.escape(self.stem)}*.progress*"):
            leftover.unlink(missing_ok=True)


def read_result(path: Path) -> dict[str, Any]:
    with parsing(path, "the result of an evaluation", "Delete it, and score the run again."):
        report = json.loads(path.read_bytes())
        check_version(path, report["format_version"], FORMAT_VERSION)
        require(report, _IN_EVERY_RESULT)
        for stage in itertools.chain(*report["stages"].values()):
            require(stage, {"restarts": int})
    return report


def stored_results(run: str | Path) -> list[dict[str, Any]]:
    """The finished evaluations in a run's folder, oldest first."""
    return sorted(map(read_result, Path(run, FOLDER).glob("*.json")), key=lambda report: report["date"])


def make_writable(folder: Path) -> None:
    """Raises OSError now, rather than after the attacks have run."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def check_examples_path(path: Path) -> None:
    if path.suffix != ".safetensors":
        raise InputError(f"Examples are saved as safetensors, so {path} must end in .safetensors.")
    if path.exists() and not (path.is_file() and is_ours(path) and "examples_of" in read_tensors(path)[1]):
        raise InputError(f"{path} holds something else, which the examples would overwrite.")


def save_examples(path: Path, result: Evaluation, places: np.ndarray, report: Mapping[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    for attack, found in result.examples.items():
        index = torch.from_numpy(places)[found.index.cpu()]
        parts = {"images": found.images, "index": index, "labels": result.labels[found.index]}
        tensors |= {f"{attack}.{name}": tensor for name, tensor in parts.items()}
    write_tensors(path, tensors, {"examples_of": report})
