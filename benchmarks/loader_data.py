"""Made-up sets for timing loaders."""

import io
import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from fastcore_at.loaders import ImageSet

CLASSES = 10
_DISTINCT = 64


def small_images(count: int) -> ImageSet:
    """CIFAR's shape. Raw pixels take the same time whatever they show."""
    images = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)
    return ImageSet(images, np.arange(count) % CLASSES)


def write_photos(folder: Path, count: int) -> Path:
    """JPEG files of ImageNet's usual size. They have detail at every scale, so they compress like photos."""
    random = np.random.default_rng(0)
    files = [
        _photo(random, (500, 375) if number % 4 else (375, 500)) for number in range(min(count, _DISTINCT))
    ]
    for number, content in zip(range(count), itertools.cycle(files)):
        path = folder / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return folder


def _photo(random: np.random.Generator, size: tuple[int, int]) -> bytes:
    pixels = np.full((size[1], size[0], 3), 128.0)
    for scale, channels in ((64, 3), (16, 3), (4, 1), (2, 1), (1, 1)):
        noise = random.integers(0, 256, (size[1] // scale, size[0] // scale, channels), np.uint8).squeeze()
        layer = np.atleast_3d(np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)))
        pixels += (layer - 128.0) * 0.08 * scale**0.5
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
