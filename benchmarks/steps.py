"""Races our training step against stock PyTorch's, in one process and in interleaved rounds."""

import argparse
import copy
import itertools
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import footprint
from benchmarks.arguments import add_names, positive, timing_parser
from benchmarks.breakdown import time_by_kernel
from benchmarks.ledger import count_step, steady_method
from benchmarks.report import Entry, Report, recording_failure
from benchmarks.stock.methods import METHODS
from benchmarks.stock.step import EAGER_STEPS
from benchmarks.targets import add_targets_between_methods, step_targets
from benchmarks.timing import Action, interleave, matmul_peak, quantiles, seconds
from benchmarks.variants import COMPILE_MODES, NAMES, Variant, choose_variants, fast_dtype
from fastcore_at.errors import InputError
from fastcore_at.models import build_model

Batches = list[tuple[Tensor, Tensor, Tensor]]
_BATCHES = 4


def make_parser() -> argparse.ArgumentParser:
    parser = timing_parser("steps", __doc__, burst=0.15)
    add_names(parser, "--methods", METHODS, "law,law-paper,fgsm-rs,pgd")
    add_names(parser, "--variants", NAMES, "ours,plain,bf16,tuned")
    add_names(parser, "--compile-modes", COMPILE_MODES, "default")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--batch-size", type=positive, default=128)
    parser.add_argument("--image-size", type=positive, default=32)
    parser.add_argument("--classes", type=positive, default=10)
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep compile caches here; empty is cold")
    parser.add_argument("--profile", action="store_true", help="also give our step's time by kernel")
    return parser


def _batches(options: argparse.Namespace) -> Batches:
    batch, size, device = options.batch_size, options.image_size, options.device
    return [
        (
            torch.rand(batch, size, size, 3, device=device).permute(0, 3, 1, 2),
            torch.randint(options.classes, (batch,), device=device),
            index,
        )
        for index in torch.randperm(_BATCHES * batch, device=device).view(_BATCHES, batch)
    ]


def _start(variant: Variant, method: str, model: nn.Module, batches: Batches, entry: Entry) -> Action:
    """Build a variant and warm up each of its programs, noting its cold start and memory in `entry`."""
    device, feed = batches[0][0].device, itertools.cycle(batches)
    meter, cached = footprint.MemoryMeter(device), footprint.cache_entries()
    model = copy.deepcopy(model).to(device)
    began = time.perf_counter()
    take_step = variant.build(method, model, batches[0][0], sum(len(x) for x, _, _ in batches))

    def step() -> Tensor:
        return take_step(*next(feed))

    seconds(step, device)
    entry.update(first_step_s=time.perf_counter() - began, caches=footprint.cache_state(cached))
    periods = EAGER_STEPS + 2 if device.type == "cuda" else 1
    # Up to the start of a period, so that memory is read at a method's occasional step.
    seconds(step, device, max(periods * METHODS[method].period - 1, 1))
    entry.update(meter.read(step))
    return step


def _race(
    method: str, model: nn.Module, batches: Batches, options: argparse.Namespace
) -> tuple[list[Entry], Action | None]:
    """An entry for each variant, and the first of our steps that ran."""
    device = options.device
    # Each method's compiled functions would count towards one limit on recompiles.
    torch.compiler.reset()
    entries: dict[str, Entry] = {}
    steps: dict[str, Action] = {}
    for variant in choose_variants(options.variants, options.compile_modes, device):
        print(f"{method}: starting {variant.name}", file=sys.stderr, flush=True)
        entry = entries[variant.name] = {"name": variant.name, "baseline": variant.baseline}
        with recording_failure(entry):
            steps[variant.name] = _start(variant, method, model, batches, entry)
    with torch.compiler.set_stance("fail_on_recompile"):
        samples = interleave(steps, entries, device, options.rounds, options.burst, METHODS[method].period)
    for name, times in samples.items():
        with recording_failure(entries[name]):
            # A step on NaNs does different work, and draws less power.
            if not torch.as_tensor(steps[name]()).isfinite():
                raise FloatingPointError("the loss is not finite")
            entries[name]["ms"] = quantiles(times, 1e3)
    ours = (steps[name] for name, entry in entries.items() if "ms" in entry and not entry["baseline"])
    return list(entries.values()), next(ours, None)


def _compare(result: Entry, peak: float, options: argparse.Namespace) -> None:
    """Add speed-ups, targets and shares of the peak to a method's result."""
    setting = options.model, options.batch_size, options.image_size
    timed = [entry for entry in result["variants"] if "ms" in entry]
    if baselines := [entry for entry in timed if entry["baseline"]]:
        best = min(baselines, key=lambda entry: entry["ms"]["q50"])
        result["best_baseline"] = best["name"]
        for entry in timed:
            entry["speed_up"] = best["ms"]["q50"] / entry["ms"]["q50"]
    result["targets"] = step_targets(result, *setting, on_gpu=options.device.type == "cuda")
    stock = count_step(steady_method(result["name"]), *setting, classes=options.classes, fuse=False)
    result["tflop"] = stock.total().flops / 1e12
    for entry in timed:
        entry["share_of_peak"] = result["tflop"] / (entry["ms"]["q50"] / 1e3) / peak


def main(argv: list[str]) -> Entry:
    parser = make_parser()
    options = parser.parse_args(argv)
    if options.profile and not any(name.startswith("ours") for name in options.variants):
        parser.error("--profile needs one of our variants")
    footprint.place_caches(options.cache)
    torch.manual_seed(0)
    try:
        model = build_model(options.model, options.classes)
    except InputError as error:
        parser.error(str(error))
    report, batches = Report("steps", argv, options.device, options.json), _batches(options)
    peak = matmul_peak(options.device, fast_dtype(options.device))
    report.data.update(
        {key: getattr(options, key) for key in ("model", "batch_size", "image_size", "classes", "rounds")},
        peak_tflops=peak,
    )
    to_profile: list[tuple[Entry, Action]] = []
    for method in options.methods:
        result: Entry = {"name": method, "variants": [], "targets": []}
        with recording_failure(result):
            result["variants"], ours = _race(method, model, batches, options)
            if options.profile and ours is not None:
                to_profile.append((result, ours))
            del ours
            _compare(result, peak, options)
        report.add(result)
    setting = options.model, options.batch_size, options.image_size
    add_targets_between_methods(report.data["results"], *setting, on_gpu=options.device.type == "cuda")
    # Last, since a GPU launches more slowly once the profiler has attached.
    for result, step in to_profile:
        result["profile"] = {"name": "profile"}
        with recording_failure(result["profile"]):
            result["profile"]["kernels"] = time_by_kernel(step, options.device)
    return report.finish()
