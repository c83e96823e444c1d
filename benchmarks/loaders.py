"""Images a second from each loader, beside a torchvision DataLoader and ffcv's own pipeline.

Every contender ends with an augmented float batch in [0, 1] on the device. `waiting` times training steps,
fed and not, on the sets that are among the cases, or else on both.
"""

import contextlib
import functools
import importlib.util
import itertools
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import loader_scaling
from benchmarks.arguments import add_names, positive, timing_parser
from benchmarks.loader_data import small_images, write_photos
from benchmarks.report import Entry, Report, recording_failure
from benchmarks.stock import loaders as stock
from benchmarks.targets import loader_targets, waiting_targets
from benchmarks.timing import Action, as_graph, interleave, quantiles
from fastcore_at.engine.engine import Engine
from fastcore_at.engine.options import EngineOptions, Extent
from fastcore_at.kernels import make_key
from fastcore_at.loaders import Data, open_source, pack
from fastcore_at.loaders.feeds import open_feed
from fastcore_at.loaders.machine import cores
from fastcore_at.loaders.order import Order
from fastcore_at.loaders.streaming.libraries import LIBRARIES
from fastcore_at.loaders.training_feed import Augmentation, TrainingFeed
from fastcore_at.methods import create_method
from fastcore_at.models import build_model

_CASES = ("small", "large", "waiting", "scaling")
_PAD, _LARGE_SIDE = 4, 224
# More batches than any contender but the DataLoader keeps ready. That one keeps two for each worker.
_READY = 6


@dataclass(frozen=True)
class _Case:
    name: str
    file: Path
    data: Data
    augmentation: Augmentation
    data_loader: Callable[[int, torch.device, int], stock.Batches]
    model: str

    def loaders(self) -> list[str]:
        """Those of ours that can serve here."""
        extras = [name for name, library in LIBRARIES.items() if not library.obstacle(self.data)]
        return ["resident"] * (not self.augmentation.resized_crop) + ["torch", *extras]

    def open(self, loader: str, options: Namespace) -> TrainingFeed:
        # Full batches only, as the baselines have.
        data = self.data.take(slice(len(self.data) // options.batch_size * options.batch_size))
        order = Order(len(data), options.batch_size)
        return open_feed(loader, data, order, self.augmentation, options.device, workers=options.workers)


def _small(options: Namespace, scratch: Path) -> _Case:
    file = scratch / "small.beton"
    data = pack(options.small or small_images(options.small_count), file)
    held = data.load()
    data_loader = functools.partial(stock.small_data_loader, held.images, held.labels, _PAD)
    return _Case("small", file, data, Augmentation(_PAD, True), data_loader, "resnet18")


def _large(options: Namespace, scratch: Path) -> _Case:
    file, folder = (
        scratch / "large.beton",
        options.large or write_photos(scratch / "photos", options.large_count),
    )
    pack(folder, file, jpeg=True)
    data, augmentation = open_source(file, image_size=_LARGE_SIDE), Augmentation(flip=True, resized_crop=0.08)
    data_loader = functools.partial(stock.large_data_loader, folder, _LARGE_SIDE)
    return _Case("large", file, data, augmentation, data_loader, "torchvision:resnet50")


def _steps(feed: TrainingFeed, step: Action) -> Iterator[object]:
    for epoch in itertools.count():
        feed.begin(epoch)
        for batch in range(len(feed.order.sizes)):
            feed.ready(batch)
            yield step()


def _our_batches(case: _Case, loader: str, options: Namespace) -> Generator[object, None, None]:
    key = make_key(0, device=options.device)
    with case.open(loader, options) as feed:
        draw: Action = functools.partial(feed.draw, options.batch_size, key)
        yield from _steps(feed, as_graph([draw]) if options.device.type == "cuda" else draw)


def _race(starts: dict[str, Callable[[], Any]], options: Namespace, ready: int) -> dict[str, Entry]:
    """Seconds a batch. Each burst first uses up what was made ready while the others ran."""
    entries: dict[str, Entry] = {name: {"name": name} for name in starts}
    actions: dict[str, Action] = {}
    with contextlib.ExitStack() as stack:
        for name, start in starts.items():
            with recording_failure(entries[name]):
                batches = stack.enter_context(contextlib.closing(start()))
                next(batches)
                actions[name] = functools.partial(next, batches)

        def settle(name: str) -> None:
            for _ in range(ready):
                actions[name]()

        times = interleave(actions, entries, options.device, options.rounds, options.burst, ready, settle)
    return {
        name: entry | ({"seconds": times[name]} if name in times else {}) for name, entry in entries.items()
    }


def _throughput(case: _Case, options: Namespace) -> Entry:
    setting = options.batch_size, options.device, options.workers
    # The DataLoader forks, so it starts before there are other threads.
    starts: dict[str, Callable[[], Any]] = {"DataLoader": functools.partial(case.data_loader, *setting)}
    starts |= {name: functools.partial(_our_batches, case, name, options) for name in case.loaders()}
    if importlib.util.find_spec("ffcv"):
        size = _LARGE_SIDE if case.augmentation.resized_crop else None
        starts["stock ffcv"] = functools.partial(stock.ffcv_loader, case.file, _PAD, size, *setting)
    entries = list(_race(starts, options, max(_READY, 2 * options.workers + 2)).values())
    for entry in entries:
        if times := entry.pop("seconds", None):
            entry["images_per_s"] = quantiles([options.batch_size / each for each in times])
    result = {
        "name": case.name,
        "images": len(case.data),
        "shape": list(case.data.shape),
        "contenders": entries,
    }
    result["kb_an_image"] = case.file.stat().st_size / len(case.data) / 1e3
    return result | {"targets": loader_targets(result)}


def _training(case: _Case, loader: str | None, options: Namespace) -> Generator[object, None, None]:
    """FGSM-RS, whose step is the shortest. With no loader, the same step over and over on one batch."""
    device, size = options.device, options.batch_size
    model = build_model(options.model or case.model, case.data.num_classes)
    model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    engine = Engine(model, optimizer, create_method("fgsm-rs"), EngineOptions(), 0, Extent())
    engine.begin(torch.rand(2, *case.data.shape, device=device), size)
    with case.open(loader or "torch", options) as feed:
        yield from itertools.islice(_steps(feed, lambda: engine.prepare(feed, size)()), None if loader else 1)
        while True:
            yield engine.prepare(feed, size)()


def _waiting(case: _Case, options: Namespace) -> Entry:
    """How much longer a step takes when it is fed, which includes all that the loader takes from it."""
    starts: dict[str, Callable[[], Any]] = {
        name or "one batch": functools.partial(_training, case, name, options)
        for name in (None, *case.loaders())
    }
    entries = list(_race(starts, options, _READY).values())
    for entry in entries:
        if times := entry.pop("seconds", None):
            entry["ms"] = quantiles(times, 1e3)
            if "ms" in entries[0]:
                entry["waiting"] = max(0.0, 1 - entries[0]["ms"]["q50"] / entry["ms"]["q50"])
    result = {"name": f"{case.name}, training", "model": options.model or case.model, "feeds": entries}
    return result | {"targets": waiting_targets(result) if options.device.type == "cuda" else []}


def make_parser() -> ArgumentParser:
    parser = timing_parser("loaders", __doc__, burst=0.5)
    add_names(parser, "--cases", _CASES, "small,large,scaling" + ",waiting" * torch.cuda.is_available())
    parser.add_argument("--small", metavar="SOURCE", help="such as cifar10 (default: made-up 32x32 images)")
    parser.add_argument(
        "--large", type=Path, metavar="FOLDER", help="class folders (default: made-up photos)"
    )
    parser.add_argument("--model", help="for `waiting` (default: ResNet-18 on small, ResNet-50 on large)")
    for flag, default, text in (
        ("--batch-size", 128, "images a batch"),
        ("--workers", cores(), "threads or processes of each contender"),
        ("--small-count", 50_000, "made-up small images"),
        ("--large-count", 8192, "made-up photos"),
        ("--scaling-count", 500_000, "images in the largest set of `scaling`"),
    ):
        parser.add_argument(flag, type=positive, default=default, help=f"{text} (default: %(default)s)")
    parser.set_defaults(rounds=5)
    return parser


def main(argv: list[str]) -> Entry:
    options = make_parser().parse_args(argv)
    report = Report("loaders", argv, options.device, options.json)
    report.data |= {"batch_size": options.batch_size, "workers": options.workers}
    sets = {"small": _small, "large": _large}
    raced, waits = [name for name in sets if name in options.cases], "waiting" in options.cases
    with tempfile.TemporaryDirectory() as scratch:
        for name in raced or list(sets) * waits:
            case = sets[name](options, Path(scratch))
            if raced:
                report.add(_throughput(case, options))
            if waits:
                report.add(_waiting(case, options))
        if "scaling" in options.cases:
            report.add(loader_scaling.measure(options.scaling_count, options.batch_size, Path(scratch)))
    return report.finish()
