"""The JSON record of a benchmark: its results, and the hardware, versions and command behind them."""

import contextlib
import datetime
import json
import os
import platform
import re
import shlex
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

import fastcore_at
from fastcore_at.files import write_text
from fastcore_at.kernels.network import tuner
from fastcore_at.training.usage import cpu_name, hardware_name

Entry = dict[str, Any]

_FOLDERS = re.compile(r"(?<![\w./])/(?:[^\s/'\"]+/)*(?=[^\s/])")


class Report:
    """Saved after each result, so that a run that is cut short keeps what it had."""

    def __init__(self, benchmark: str, argv: Sequence[str], device: torch.device, path: Path | None) -> None:
        self._path = path
        self.data: Entry = {
            "benchmark": benchmark,
            "command": shlex.join(["python", "-m", "benchmarks", benchmark, *argv]),
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "hardware": _hardware(device),
            "versions": {
                "fastcore_at": fastcore_at.__version__,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                "triton": triton.__version__,
                "cuda": torch.version.cuda,
                "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,
            },
            "complete": False,
            "results": [],
        }
        self.save()

    def add(self, result: Entry) -> None:
        self.data["results"].append(result)
        self.save()

    def finish(self) -> Entry:
        self.data["complete"] = True
        self.save()
        return without_folders(self.data)

    def save(self) -> None:
        self.data["rejected_tilings"] = {form: str(error) for form, error in tuner.rejected.items()}
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_text(self._path, json.dumps(without_folders(self.data), indent=1) + "\n")


def without_folders(value: Any) -> Any:
    """Absolute paths cut down to their last name, so that a record can be published."""
    if isinstance(value, dict):
        return {key: without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_folders, value))
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


@contextlib.contextmanager
def recording_failure(entry: Entry) -> Iterator[None]:
    """An error in the block becomes `entry["error"]`, and the benchmark goes on."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        entry["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def failures(value: Any, where: str = "") -> list[str]:
    """Every recorded error in a report, with its place."""
    if isinstance(value, list):
        return [found for item in value for found in failures(item, where)]
    if not isinstance(value, dict):
        return []
    where = f"{where} {value.get('name', '')}".strip()
    own = [f"{where}: {value['error']}"] if "error" in value else []
    return own + failures(list(value.values()), where)


def _hardware(device: torch.device) -> Entry:
    cpu, threads = cpu_name(), torch.get_num_threads()
    found: Entry = {"device": device.type, "cpu": cpu, "cores": os.cpu_count(), "threads": threads}
    if device.type != "cuda":
        return found | {"name": hardware_name(device)}
    gpu = torch.cuda.get_device_properties(device)
    return found | {
        "name": gpu.name,
        "capability": f"{gpu.major}.{gpu.minor}",
        "memory_gb": round(gpu.total_memory / 1e9, 1),
    }
