"""Clocks: interleaved rounds, CUDA graphs, and the two ceilings of a device."""

import functools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from benchmarks.report import Entry, recording_failure

Action = Callable[[], object]
Quantiles = dict[str, float]


def seconds(action: Action, device: torch.device, calls: int = 1) -> float:
    """Wall time a call, from an idle device until it is idle again."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        action()
    wait()
    return (time.perf_counter() - start) / calls


def quantiles(samples: Sequence[float], scale: float = 1.0) -> Quantiles:
    return {f"q{share}": float(np.percentile(samples, share)) * scale for share in (20, 50, 80)}


def interleave(
    actions: dict[str, Action],
    entries: dict[str, Entry],
    device: torch.device,
    rounds: int,
    burst: float,
    period: int = 1,
    settle: Callable[[str], object] = lambda name: None,
) -> dict[str, list[float]]:
    """Seconds a call in each round, in which every action runs for about `burst` seconds.

    The order turns from round to round, so that drift in clocks and heat hits all alike.
    A burst is whole periods of calls, so that occasional work counts at its true rate.
    `settle` is called with an action's name before each of its bursts, and is not timed.
    An action that raises drops out, with the error in its entry.
    """
    samples: dict[str, list[float]] = {name: [] for name in actions}
    calls: dict[str, int] = {}
    names = list(actions)
    for turn in range(rounds):
        for place in range(len(names)):
            name = names[(place + turn) % len(names)]
            if "error" in entries[name]:
                continue
            with recording_failure(entries[name]):
                settle(name)
                if name not in calls:
                    calls[name] = period * max(1, math.ceil(burst / seconds(actions[name], device) / period))
                samples[name].append(seconds(actions[name], device, calls[name]))
    return {name: times for name, times in samples.items() if "error" not in entries[name]}


def as_graph(calls: Sequence[Action]) -> Action:
    """One replay of all of `calls`. Their results share no memory, so writes miss the cache too."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls:
            call()
    # thread_local: a loader's threads may call CUDA meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = [call() for call in calls]
    del results
    graph.replay()
    return graph.replay


def _best_rate(action: Action, amount: float, device: torch.device) -> float:
    calls = 10 if device.type == "cuda" else 1
    return amount / min(seconds(action, device, calls) for _ in range(5))


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """GB/s of a copy far larger than the cache, counting bytes read and written."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**26, device=device)
    return _best_rate(functools.partial(torch.empty_like(source).copy_, source), 2e-9 * source.nbytes, device)


@functools.cache
def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """TFLOP/s of a large matrix product. The values are random, since zeros run faster."""
    size = 8192 if device.type == "cuda" else 1024
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
    return _best_rate(lambda: torch.mm(left, right.T, out=out), 2e-12 * size**3, device)
