"""A torchvision DataLoader and ffcv's Loader, as a careful user sets them up.

Both move uint8 to the device and scale it there. Their epochs are as long as ImageNet's, so that a small
set does not make them pay for starting one more often.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import datasets, transforms

Batches = Generator[tuple[Tensor, Tensor], None, None]
_EPOCH_BATCHES = 10_000


class _Arrays(Dataset):
    """As torchvision's CIFAR10 holds and serves its images."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, pad: int) -> None:
        self._images, self._labels = images, labels.tolist()
        self._transform = _with_flip(transforms.RandomCrop(images.shape[1:3], pad))

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._transform(Image.fromarray(self._images[index])), self._labels[index]


def _with_flip(crop: Any) -> Any:
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.PILToTensor()])


def _scaled(batches: Iterable[Any], device: torch.device) -> Batches:
    for x, y in batches:
        yield x.to(device, non_blocking=True).float().div_(255), y.to(device, non_blocking=True)


def _data_loader(data: Any, batch_size: int, device: torch.device, workers: int) -> Batches:
    sampler, pins = RandomSampler(data, num_samples=_EPOCH_BATCHES * batch_size), device.type == "cuda"
    loader = DataLoader(data, batch_size, sampler=sampler, num_workers=workers, pin_memory=pins)
    return _scaled(itertools.chain.from_iterable(itertools.repeat(loader)), device)


def small_data_loader(
    images: np.ndarray, labels: np.ndarray, pad: int, batch_size: int, device: torch.device, workers: int
) -> Batches:
    return _data_loader(_Arrays(images, labels, pad), batch_size, device, workers)


def large_data_loader(
    folder: Path, size: int, batch_size: int, device: torch.device, workers: int
) -> Batches:
    data = datasets.ImageFolder(folder, _with_flip(transforms.RandomResizedCrop(size)))
    return _data_loader(data, batch_size, device, workers)


def ffcv_loader(
    file: Path, pad: int, size: int | None, batch_size: int, device: torch.device, workers: int
) -> Batches:
    """With `size` a random resized crop, and otherwise a shift of up to `pad`."""
    threads = torch.get_num_threads()
    from ffcv import transforms as steps
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.reader import Reader

    if size:
        image = [decoders.RandomResizedCropRGBImageDecoder((size, size))]
    else:
        image = [decoders.SimpleRGBImageDecoder(), steps.RandomTranslate(pad)]

    def on_device() -> list[Any]:
        return [steps.ToTensor(), *([steps.ToDevice(device, non_blocking=True)] * (device.type == "cuda"))]

    pipelines = {
        "image": [*image, steps.RandomHorizontalFlip(), *on_device(), steps.ToTorchImage()],
        "label": [decoders.IntDecoder(), *on_device()],
    }
    indices = np.arange(_EPOCH_BATCHES * batch_size) % int(Reader(str(file)).num_samples)
    loader = Loader(str(file), batch_size, workers, True, OrderOption.RANDOM, False, 0, indices, pipelines)
    while True:
        with contextlib.closing(iter(loader)) as batches:
            yield next(_scaled(batches, device))
            # ffcv has set the whole process's thread count.
            torch.set_num_threads(threads)
            yield from _scaled(batches, device)
