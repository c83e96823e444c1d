import pytest
import torch

from fastcore_at.kernels import gather, make_key
from fastcore_at.kernels.operator import OPERATORS


@pytest.mark.parametrize("pad, flip, cutout", [(0, False, 0), (4, True, 0), (2, True, 5), (12, True, 30)])
@pytest.mark.parametrize("seed, step", [(0, 0), (2**61 + 5, 2**33 + 1), (-3, -1)])
def test_the_compiled_body_equals_the_reference_bit_for_bit(pad, flip, cutout, seed, step):
    images = torch.randint(256, (20, 7, 11, 3), dtype=torch.uint8)
    args = images, torch.randint(-1, 21, (300,)), make_key(seed, step), 2**30 + 2, pad, flip, cutout, 0.3
    for ours, expected in zip(
        gather._on_host(*args), OPERATORS["gather_batch"].reference(*args), strict=True
    ):
        assert torch.equal(ours, expected) and ours.stride() == expected.stride()


def test_a_wrong_compiled_body_gives_way_to_the_reference(monkeypatch, lenient, caplog):
    images, index = torch.randint(256, (70, 32, 32, 3), dtype=torch.uint8), torch.arange(70)
    right = gather._on_host
    monkeypatch.setattr(gather, "_on_host", lambda images, *rest: right(255 - images, *rest))
    monkeypatch.setattr(OPERATORS["gather_batch"], "_trusted", {})
    assert torch.equal(gather.gather_batch(images, index), images.permute(0, 3, 1, 2) / 255)
    assert "Not using the CPU kernel gather_batch" in caplog.text
