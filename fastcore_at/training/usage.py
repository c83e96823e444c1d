"""What a run trains on, and the most memory that it has needed."""

import contextlib
import platform
import re
from pathlib import Path
from typing import Any

import torch


def _kernel_says(path: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(pattern, Path(path).read_text(errors="replace")):
            return found[1]
    return None


def cpu_name() -> str:
    return _kernel_says("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine()


def hardware_name(device: torch.device) -> str:
    """Times compare only where this is equal, so a CPU's name has the thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{cpu_name()}, {threads} thread{'s' * (threads > 1)}"


def graph_bytes(device: torch.device) -> int:
    """What graphs hold besides their tensors: a replay works there, and allocates nothing."""
    index = torch.cuda.current_device() if device.index is None else device.index
    pools = (s for s in torch.cuda.memory_snapshot() if s["device"] == index and any(s["segment_pool_id"]))
    return sum(pool["total_size"] - pool["allocated_size"] for pool in pools)


class Usage:
    def __init__(self, device: torch.device, ranks: int = 1) -> None:
        self._device = device
        self._hardware = f"{ranks} x " * (ranks > 1) + hardware_name(device)

    def restart(self) -> None:
        """So that an earlier run, validation or the kernels' proofs do not set the peak."""
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            with contextlib.suppress(OSError):
                # Linux's request to restart the peak of the resident size.
                Path("/proc/self/clear_refs").write_text("5")

    def read(self) -> dict[str, Any]:
        return {"hardware": self._hardware, "peak_memory": self._peak_bytes()}

    def _peak_bytes(self) -> int | None:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) + graph_bytes(self._device)
        kibibytes = _kernel_says("/proc/self/status", r"VmHWM:\s*(\d+) kB")
        return 1024 * int(kibibytes) if kibibytes else None
