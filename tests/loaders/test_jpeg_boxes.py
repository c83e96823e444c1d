import io

import numpy as np
import pytest
from PIL import Image

from fastcore_at.loaders.decoding import decode
from fastcore_at.loaders.streaming.jpeg import decode_box


def noise(mode="RGB", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (70, 45, 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return np.frombuffer(file.getvalue(), np.uint8).copy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"subsampling": 0},
        {"subsampling": 1},
        {"progressive": True},
        {"restart_marker_rows": 1},
        {"mode": "L"},
    ],
    ids=str,
)
def test_a_box_has_exactly_the_pixels_of_the_whole_image(options):
    encoded = noise(**options)
    whole = decode(encoded.tobytes())
    for bottom in range(2, 71):
        assert np.array_equal(decode_box(encoded, [1, 3, bottom - 1, 40]), whole[1:bottom, 3:43])


def test_cmyk_and_cut_files_are_left_to_the_full_decoder():
    assert decode_box(noise("CMYK"), [0, 0, 70, 45]) is None
    assert decode_box(noise()[:900], [0, 0, 70, 45]) is None
