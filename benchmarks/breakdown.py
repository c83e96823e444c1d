"""A step's time by kernel on a GPU, or by operator on the CPU."""

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.report import Entry
from benchmarks.timing import Action, seconds

_STEPS = 5


def time_by_kernel(step: Action, device: torch.device) -> list[Entry]:
    """Longest first. Kernels on two streams overlap, so the sum can exceed the step's time."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with profile(activities=activities) as trace:
        seconds(step, device, _STEPS)
    rows = [
        {
            "kernel": event.key,
            "calls": event.count / _STEPS,
            "us": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / _STEPS,
        }
        for event in trace.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    if not any(row["us"] for row in rows):
        raise RuntimeError("the profiler saw no kernels; CUPTI may be missing or not permitted")
    return sorted(rows, key=lambda row: -row["us"])
