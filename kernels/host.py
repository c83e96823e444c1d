"""Loops for the CPU, compiled by numba. Importing this loads numba, which takes about half a second."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from fastcore_at.kernels.fallback import warn_once
from fastcore_at.kernels.philox import philox

_philox = numba.njit(inline="always")(philox)


def _compiled(signature: str) -> Callable[[Callable[..., None]], Any]:
    def compile_now(function: Callable[..., None]) -> Any:
        options = {"nogil": True, "error_model": "numpy"}
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except Exception as error:
            # If the cache was not at fault, this fails as well.
            uncached = numba.njit(signature, **options)(function)
            warn_once(
                "numba's cache",
                f"numba's cache cannot be used, so each run compiles again: {error!r}. "
                "NUMBA_CACHE_DIR names another folder.",
            )
            return uncached

    return compile_now


@_compiled("void(i8, i8, i8, i8, f4[:, ::1])")
def draw(seed: int, step: int, stream: int, dropped_bits: int, out: np.ndarray) -> None:
    """Fill each row of `out` with the leading bits of its counter's four words."""
    flat = out.reshape(-1)
    for counter in range(len(out)):
        words = _philox(seed, step, stream, counter)
        for lane in range(4):
            flat[np.uint64(4 * counter + lane)] = np.int32(words[lane] >> dropped_bits)


# Unsigned indices spare the checks for negative ones, which keep a loop from being vectorised.
@numba.njit(inline="always")
def _mirror(image: np.ndarray, out: np.ndarray) -> None:
    last = image.shape[1] - 3
    for row in range(len(image)):
        for at in range(0, last + 1, 3):
            for channel in range(3):
                out[row, np.uint64(at + channel)] = image[row, np.uint64(last - at + channel)]


@numba.njit(inline="always")
def _scale(
    image: np.ndarray, row: int, start: int, out: np.ndarray, to_row: int, to: int, length: int
) -> None:
    for at in range(length):
        out[to_row, np.uint64(to + at)] = np.float32(image[row, np.uint64(start + at)]) / np.float32(255)


@_compiled("void(u1[:, :, ::1], i8[::1], i8[::1], i8, i8, b1, i8, f8, f4[:, :, ::1], i8[:, ::1])")
def gather(
    images: np.ndarray,
    index: np.ndarray,
    key: np.ndarray,
    stream: int,
    pad: int,
    flip: bool,
    cutout: int,
    fill: float,
    out: np.ndarray,
    places: np.ndarray,
) -> None:
    """`images` is uint8 RGB, N x H x 3W. `out` is float32, in the same layout."""
    count, height, width = len(images), images.shape[1], images.shape[2] // 3
    mirror_image = np.empty(images.shape[1:], np.uint8)
    for slot, sample in enumerate(index):
        down, right, mirror, hole = _philox(key[0], key[1], stream, slot)
        top, left, mirrored = down * (2 * pad + 1) >> 32, right * (2 * pad + 1) >> 32, (mirror >> 31) * flip
        places[slot, 0], places[slot, 1], places[slot, 2] = top, left, mirrored
        target = out[slot]
        if pad or not 0 <= sample < count:
            target.fill(fill)
        if 0 <= sample < count:
            image, shift = images[sample], left - pad
            if mirrored:
                _mirror(image, mirror_image)
                image, shift = mirror_image, -shift
            first, length = 3 * max(0, -shift), 3 * (width - abs(shift))
            for row in range(max(0, pad - top), min(height, height + pad - top)):
                _scale(image, row + top - pad, first + 3 * shift, target, row, first, length)
        if cutout:
            centre = hole * (height * width) >> 32
            top, left = centre // width - cutout // 2, centre % width - cutout // 2
            target[max(0, top) : top + cutout, 3 * max(0, left) : 3 * (left + cutout)] = 0
