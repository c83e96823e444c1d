import itertools

import pytest
import torch

from fastcore_at.kernels import gather, layout, make_key, philox, starts
from fastcore_at.kernels.operator import OPERATORS
from tests.kernels.cases import CASES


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


@pytest.mark.parametrize("kind", ["bernoulli", "uniform", "normal"])
@pytest.mark.parametrize("seed, step, stream", [(0, 0, 0), (2**63 - 1, 2**33 + 1, 2**32 + 7), (-3, -1, -1)])
def test_compiled_noise_equals_the_reference_bit_for_bit(kind, seed, step, stream):
    args = torch.rand(7, 3, 31, 5), make_key(seed, step), stream, kind, 0.1, True
    assert torch.equal(starts._on_host(*args), OPERATORS["random_start"].reference(*args))


def test_philox_gives_the_same_words_on_tensors_as_on_arrays():
    key = make_key(-(2**50) - 1, 2**40 + 9)
    on_tensors = torch.stack(philox.philox(*key, 5, torch.arange(999)), 1)
    assert torch.equal(on_tensors, philox.words_reference(key, 5, 999))


def test_small_calls_load_numba_only_once_they_are_many(monkeypatch):
    monkeypatch.setattr(philox, "_small_calls", itertools.count())
    repaid = [philox.repays_numba(100) for _ in range(5000)]
    assert not any(repaid[:1000]) and repaid[-1]


@pytest.mark.parametrize("case", [name for name in CASES if name.startswith(("sign", "l2", "lip", "sgd"))])
def test_working_in_pieces_changes_no_result(case, monkeypatch):
    whole = CASES[case]((7, 3, 8, 8), "cpu")
    monkeypatch.setattr(layout, "_CACHED_VALUES", 128)
    torch.manual_seed(0)
    torch.testing.assert_close(CASES[case]((7, 3, 8, 8), "cpu"), whole, rtol=0, atol=0)
