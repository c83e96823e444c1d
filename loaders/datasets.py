"""A torch Dataset as a source: read into memory if it is small, and sample by sample if not."""

import logging
import math
import threading
from collections.abc import Iterator, Sized

import numpy as np
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from fastcore_at.errors import InputError
from fastcore_at.loaders.arrays import as_array, as_levels, channels_last, is_tensor, rounded_to_levels
from fastcore_at.loaders.decoding import pillow_pixels
from fastcore_at.loaders.guards import is_small, naming
from fastcore_at.loaders.imageset import ImageSet
from fastcore_at.loaders.lazyset import Data, LazySet
from fastcore_at.loaders.stacking import check_not_empty, check_same_shape, stack_blocks
from fastcore_at.loaders.stores import Store, spread

logger = logging.getLogger("fastcore_at")

# Enough that a transform which changes one sample in twenty is missed about twice in a million reads.
_PROBES = 128


class DatasetStore(Store):
    sizes = None

    def __init__(self, dataset: Dataset, count: int, channels: int) -> None:
        self._dataset, self._count, self.channels = dataset, count, channels
        # Datasets are written for worker processes, and may share one file handle between reads.
        self._reading = threading.Lock()

    def __len__(self) -> int:
        return self._count

    def read(self, row: int) -> np.ndarray:
        with naming(f"sample {row} of the {type(self._dataset).__name__}"), self._reading:
            try:
                pixels = rounded_to_levels(_read_sample(self._dataset, row)[0])[0]
            except Exception as error:  # The user's code. A loader replaces such a sample, and counts it.
                raise InputError(f"it cannot be read ({error})") from error
            if pixels.shape[2] not in (1, self.channels):
                raise InputError(f"it has {pixels.shape[2]} channels, and the others {self.channels}")
            return np.broadcast_to(pixels, (*pixels.shape[:2], self.channels)).copy()


def open_dataset(dataset: Dataset, image_size: int | None) -> Data:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise InputError(
            "a Dataset must have a length and be indexable, so that it can be shuffled and resumed"
        )
    count = len(dataset)
    check_not_empty(count)
    _refuse_random_transforms(dataset, count)
    shape = _read_sample(dataset, 0)[0].shape[1:]
    if is_small(count * (image_size**2 * shape[2] if image_size else math.prod(shape))):
        return _read_whole(dataset, count, image_size)

    channels, is_exact = 1, True
    for index in spread(count, _PROBES):
        block = _read_sample(dataset, index)[0]
        if image_size is None:
            check_same_shape((*block.shape[1:3], shape[2]), shape, index)
        channels, is_exact = max(channels, block.shape[3]), as_levels(block) is not None and is_exact
    if not is_exact:
        logger.warning("A Dataset this large is streamed in 8 bits, so its pixels are rounded.")
    return LazySet.of(DatasetStore(dataset, count, channels), _labels(dataset, count), image_size)


def _read_whole(dataset: Dataset, count: int, image_size: int | None) -> ImageSet:
    labels = [np.empty(0)] * count

    def blocks() -> Iterator[np.ndarray]:
        for index in range(count):
            block, labels[index] = _read_sample(dataset, index)
            yield block

    images = stack_blocks(blocks, count, image_size)
    return ImageSet(images, as_array(labels))


def _labels(dataset: Dataset, count: int) -> np.ndarray:
    """torchvision's `targets` saves reading every image, unless a target transform has made it wrong."""
    targets = getattr(dataset, "targets", None)
    if isinstance(targets, Sized) and len(targets) == count:
        listed = as_array(targets)
        if all(_read_sample(dataset, i)[1].tolist() == [listed[i].tolist()] for i in spread(count, _PROBES)):
            return listed
    return as_array([_read_sample(dataset, index)[1].tolist() for index in range(count)])


def _refuse_random_transforms(dataset: Dataset, count: int) -> None:
    for index in np.linspace(0, count - 1, _PROBES).astype(int).tolist():
        first, second = ([part.tobytes() for part in _read_sample(dataset, index)] for _ in range(2))
        if first != second:
            raise InputError(
                f"sample {index} changes from one read to the next, so a run could not be repeated or "
                "resumed. Remove the random transforms: the engine augments on the device."
            )


def _read_sample(dataset: Dataset, index: int) -> tuple[np.ndarray, np.ndarray]:
    """A 1 x H x W x C block, and its label."""
    try:
        sample = dataset[index]
    except OSError as error:
        raise InputError(f"sample {index} cannot be read ({error})") from error
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise InputError(f"sample {index} is not an (image, label) pair")
    image, label = sample
    if isinstance(image, Image.Image):
        block = pillow_pixels(image)[None]
    else:
        block = channels_last(as_array(image)[None], from_torch=is_tensor(image))
    return block, as_array(label).flatten()
