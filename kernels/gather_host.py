"""The CPU body of `gather_batch`, compiled by numba. Importing it loads numba."""

import numba
import numpy as np

from fastcore_at.kernels.philox import KEY_INCREMENTS, LOW, MULTIPLIERS


@numba.njit(cache=True, nogil=True)
def _words(key: np.ndarray, stream: int, counter: int) -> tuple[int, int, int, int]:
    c0, c1, c2, c3 = counter & LOW, counter >> 32, key[1] & LOW, stream
    k0, k1 = key[0] & LOW, (key[0] >> 32) & LOW
    for _ in range(10):
        first, second = np.uint64(c0) * np.uint64(MULTIPLIERS[0]), np.uint64(c2) * np.uint64(MULTIPLIERS[1])
        c0, c2 = ((np.int64(second) >> 32) ^ c1 ^ k0) & LOW, ((np.int64(first) >> 32) ^ c3 ^ k1) & LOW
        c1, c3 = np.int64(second) & LOW, np.int64(first) & LOW  # type: ignore[assignment]
        k0, k1 = k0 + KEY_INCREMENTS[0], k1 + KEY_INCREMENTS[1]
    return c0, c1, c2, c3


@numba.njit(cache=True, nogil=True, error_model="numpy")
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
        down, right, mirror, hole = _words(key, stream, slot)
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
