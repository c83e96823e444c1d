"""Times each public kernel against eager PyTorch and torch.compile, over sizes."""

import argparse
import functools
import gc
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.arguments import add_names, timing_parser
from benchmarks.kernel_cases import CASES, Case, Shape
from benchmarks.report import Entry, Report, recording_failure
from benchmarks.targets import kernel_targets
from benchmarks.timing import Action, as_graph, copy_bandwidth, interleave, quantiles
from fastcore_at.kernels.launch import recording

SIZES: dict[str, Shape] = {
    "cifar": (128, 3, 32, 32),
    "odd": (97, 3, 61, 67),
    "medium": (32, 3, 224, 224),
    "large": (256, 3, 224, 224),
}
CONTENDERS = ("ours", "eager", "compiled")
_CPU_CACHE_BYTES = 32 * 2**20


def _function(contender: str, case: Case) -> Callable[..., Any]:
    if contender == "compiled":
        return torch.compile(case.stock, fullgraph=True, dynamic=False)
    return case.ours if contender == "ours" else case.stock


def _input_sets(case: Case, device: torch.device) -> int:
    """Enough that each has left the cache before its next turn."""
    on_gpu = device.type == "cuda"
    cache = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else _CPU_CACHE_BYTES
    return max(math.ceil(4 * cache / case.bytes), 2 if on_gpu else 1)


def _in_turn(calls: list[Action]) -> Action:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def _measure(case: Case, options: argparse.Namespace) -> list[Entry]:
    device, on_gpu = options.device, options.device.type == "cuda"
    torch.compiler.reset()
    # Freeing an earlier graph in the middle of a capture would break it.
    gc.collect()
    sets = [case.draw() for _ in range(_input_sets(case, device))]
    names = [name for name in options.contenders if not (case.stock_on_host and name == "compiled")]
    entries: dict[str, Entry] = {name: {"name": name} for name in names}
    plain: dict[str, Action] = {}
    replays: dict[str, Action] = {}
    for name, entry in entries.items():
        with recording_failure(entry):
            function = _function(name, case)
            calls: list[Action] = [functools.partial(case.call, function, inputs) for inputs in sets]
            calls[0]()
            if on_gpu and (name == "ours" or not case.stock_on_host):
                with recording() as launches:
                    replays[name] = as_graph(calls)
                if name == "ours" and not launches:
                    raise RuntimeError("the reference ran in place of the Triton kernel")
                # Capturing emptied the allocator's cache.
                calls[0]()
            plain[name] = _in_turn(calls)
    race = functools.partial(interleave, device=device, rounds=options.rounds, burst=options.burst)
    with torch.compiler.set_stance("fail_on_recompile"):
        for name, times in race(replays, entries).items():
            entries[name]["device_us"] = quantiles(times, 1e6 / len(sets))
        for name, times in race(plain, entries).items():
            entry = entries[name]
            entry["call_us"] = quantiles(times, 1e6)
            entry["gb_per_s"] = case.bytes / 1e3 / (entry.get("device_us") or entry["call_us"])["q50"]
            entry["share_of_copy"] = entry["gb_per_s"] / copy_bandwidth(device)
    return list(entries.values())


def make_parser() -> argparse.ArgumentParser:
    parser = timing_parser("kernels", __doc__, burst=0.01)
    add_names(parser, "--kernels", CASES)
    add_names(parser, "--sizes", SIZES)
    add_names(parser, "--contenders", CONTENDERS)
    return parser


def main(argv: list[str]) -> Entry:
    options = make_parser().parse_args(argv)
    torch.manual_seed(0)
    report = Report("kernels", argv, options.device, options.json)
    report.data.update(rounds=options.rounds, copy_gb_per_s=copy_bandwidth(options.device))
    for size, name in itertools.product(options.sizes, options.kernels):
        print(f"{name}: {size}", file=sys.stderr, flush=True)
        result: Entry = {"name": name, "size": size, "shape": list(SIZES[size]), "contenders": []}
        with recording_failure(result):
            case = CASES[name](SIZES[size], options.device)
            result.update(bytes=case.bytes, contenders=_measure(case, options))
        result["targets"] = kernel_targets(result) if options.device.type == "cuda" else []
        report.add(result)
    return report.finish()
