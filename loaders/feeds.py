"""The four loaders behind one interface: choosing one, opening it, and a pass for evaluation."""

import contextlib
import os
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fastcore_at.errors import InputError
from fastcore_at.kernels.gather import gather_batch
from fastcore_at.kernels.philox import make_key
from fastcore_at.loaders.guards import amount, check_fits_in_memory, naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.lazyset import Data, LazySet
from fastcore_at.loaders.machine import cores, memory_limit
from fastcore_at.loaders.order import Order, evaluation_parts
from fastcore_at.loaders.parallel import Workers
from fastcore_at.loaders.resident import ResidentFeed
from fastcore_at.loaders.stacking import stack_array
from fastcore_at.loaders.stores import ArrayStore
from fastcore_at.loaders.streaming.assembly import Assembler, Job
from fastcore_at.loaders.streaming.feed import StreamingFeed
from fastcore_at.loaders.streaming.libraries import LIBRARIES
from fastcore_at.loaders.streaming.prefetch import SLOTS, Prefetcher
from fastcore_at.loaders.streaming.slots import Buffers
from fastcore_at.loaders.training_feed import Augmentation, Drawn, TrainingFeed

LOADERS = ("auto", "resident", "torch", "ffcv", "dali")
# The rest is for the model, its activations and a method's per-sample state.
_RESIDENT_SHARE = 0.25


class Choice(NamedTuple):
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def choose_loader(
    name: str, data: Data, augmentation: Augmentation, device: torch.device, extra: Data | None = None
) -> Choice:
    """What `auto` means here, or the named loader if it can serve."""
    if name != "auto":
        _check_serves(name, data, augmentation)
        return Choice(name, "as asked")
    size = sum(each.nbytes for each in _sets(data, extra))
    is_in_memory = device.type == "cpu" and all(isinstance(each, ImageSet) for each in _sets(data, extra))
    if augmentation.resized_crop:
        why = "random resized crops are cut from the stored images"
    elif is_in_memory or size <= _resident_limit(device):
        return Choice("resident", f"the {amount(size)} of images fit on the device")
    else:
        why = f"the {amount(size)} of images are over the {amount(_resident_limit(device))} kept on a device"
    if device.type == "cuda" and not LIBRARIES["dali"].obstacle(data):
        return Choice("dali", f"{why}, and DALI decodes JPEG on the GPU")
    if not LIBRARIES["ffcv"].obstacle(data):
        return Choice("ffcv", f"{why}, and ffcv reads this file")
    return Choice("torch", f"{why}, and no installed extra reads this source better")


def open_feed(
    name: str,
    data: Data,
    order: Order,
    augmentation: Augmentation,
    device: torch.device,
    *,
    image_size: int | None = None,
    extra: Data | None = None,
    dtype: torch.dtype = torch.float32,
    layout: torch.memory_format = torch.channels_last,
    workers: int | None = None,
) -> TrainingFeed:
    """`image_size` replaces the set's own. `workers` is by default this process's share of the cores."""
    name, sets = choose_loader(name, data, augmentation, device, extra).name, _sets(data, extra)
    if (order.samples, order.total) != (len(data), sum(map(len, sets))):
        raise InputError("The order was made for other numbers of samples than the data has.")
    if len({(_shape(each, image_size), _pixel_type(each)) for each in sets}) > 1:
        first, second = (f"{_shape(each, image_size)} {_pixel_type(each)}" for each in sets)
        raise InputError(f"The training images are {first}, but the extra images are {second}.")
    if name == "resident":
        own, *more = (_loaded(each, image_size) for each in sets)
        return ResidentFeed(own, augmentation, device, dtype, layout, order, *more)
    area = augmentation.resized_crop
    prefetcher = _prefetcher(name, sets, order.sizes[0], device, image_size, area, workers, replaces=True)
    return StreamingFeed(prefetcher, order, augmentation, dtype, layout)


def evaluation_batches(
    data: Data,
    batch_size: int,
    device: torch.device,
    *,
    loader: str = "auto",
    rank: int = 0,
    world: int = 1,
    image_size: int | None = None,
    workers: int | None = None,
) -> Generator[Drawn, None, None]:
    """This rank's part of one pass in order, not augmented. Ranks may differ in their number of batches.

    `auto` is our own reader, so that a score does not depend on which extras are installed.
    """
    if loader != "auto":
        _check_serves(loader, data, Augmentation())
    if not (parts := evaluation_parts(len(data), batch_size, rank, world)):
        return
    if loader == "resident":
        data = _loaded(data, image_size)
    prefetcher = _prefetcher(loader, [data], len(parts[0]), device, image_size, 0.0, workers, replaces=False)
    with contextlib.closing(prefetcher):
        prefetcher.start(map(Job, parts))
        key = make_key(0, device=device)
        for part in parts:
            prefetcher.advance()
            rows, labels, indices = prefetcher.inputs.facts[:, : len(part)].clone()
            yield Drawn(gather_batch(prefetcher.inputs.images, rows, key), labels, indices)


def _check_serves(name: str, data: Data, augmentation: Augmentation) -> None:
    if name not in LOADERS:
        raise InputError(f"Unknown loader {name!r}. Use {', '.join(LOADERS)}.")
    if name == "resident" and augmentation.resized_crop:
        raise InputError(
            "The resident loader cuts no resized crops. Use --loader auto, or --set resized_crop=0."
        )
    if name in LIBRARIES and (obstacle := LIBRARIES[name].obstacle(data)):
        raise InputError(f"The {name} loader cannot be used: {obstacle}. --loader torch reads any source.")


def _prefetcher(
    name: str,
    sets: list[Data],
    batch_size: int,
    device: torch.device,
    image_size: int | None,
    least_area: float,
    workers: int | None,
    replaces: bool,
) -> Prefetcher:
    lazy, library = [_lazy(each, image_size) for each in sets], LIBRARIES.get(name)
    (channels, height, width), dtype = lazy[0].shape, _pixel_type(sets[0])
    with naming(f"Streaming batches of {batch_size} images of {height}x{width} pixels"):
        check_fits_in_memory((SLOTS + 1) * batch_size * height * width * channels * dtype.itemsize)
    inputs = Buffers.zeros((batch_size, height, width, channels), dtype, device)
    threads = Workers(workers or max(1, cores() // _local_ranks()))
    decoders = [
        library.open(each, batch_size, inputs.images.device, threads) if library else None for each in lazy
    ]
    return Prefetcher(Assembler(lazy, decoders, least_area, threads, replaces), inputs)


def _sets(data: Data, extra: Data | None) -> list[Data]:
    return [data] if extra is None else [data, extra]


def _shape(data: Data, image_size: int | None) -> tuple[int, int, int]:
    return (data.shape[0], image_size, image_size) if image_size else data.shape


def _pixel_type(data: Data) -> torch.dtype:
    return torch.float32 if isinstance(data, ImageSet) and data.images.dtype == np.float32 else torch.uint8


def _lazy(data: Data, image_size: int | None) -> LazySet:
    if isinstance(data, ImageSet):
        data = LazySet(ArrayStore(data.images), np.arange(len(data)), data.labels)
    return data.resized(image_size) if image_size else data


def _loaded(data: Data, image_size: int | None) -> ImageSet:
    if not image_size or data.shape == _shape(data, image_size):
        return data.load()
    if isinstance(data, LazySet):
        return data.resized(image_size).load()
    return replace(data, images=stack_array(data.images, image_size))


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _resident_limit(device: torch.device) -> int:
    """By total memory, not free memory, so that all ranks choose alike. Each holds a copy on the host too."""
    limit = memory_limit() // _local_ranks()
    if device.type == "cuda":
        return min(limit, int(_RESIDENT_SHARE * torch.cuda.get_device_properties(device).total_memory))
    return limit
