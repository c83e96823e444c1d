import pytest
import torch

from fastcore_at.attacks.draws import in_ball, on_sphere, sample_keys, uniform
from fastcore_at.attacks.oracle import lengths


def test_the_stream_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    found = uniform(torch.tensor([1234567]), 3, torch.float64)[0]
    assert (found * 2**23 - 0.5).tolist() == [word >> 41 for word in published]


def test_samples_streams_and_seeds_draw_apart():
    samples = torch.arange(20)
    keys = torch.cat([sample_keys(seed, samples, stream) for seed in (0, 1) for stream in (0, 1)])
    draws = uniform(keys, 4000, torch.float32)
    assert (draws.corrcoef() - torch.eye(80)).abs().max() < 0.08
    assert torch.equal(uniform(keys[:2], 5, torch.float32, torch.tensor([9, 70]))[1], draws[1, 70:75])


@pytest.mark.parametrize("norm, kurtosis", [("linf", 1.8), ("l2", 3.0)])
def test_starts_have_their_lengths_and_shapes(norm, kurtosis):
    keys, like = sample_keys(0, torch.arange(200)), torch.empty(200, 3, 16, 16)
    sphere, ball = on_sphere(keys, like, norm), lengths(in_ball(keys, like, norm), norm)
    torch.testing.assert_close(lengths(sphere, norm), torch.ones(200))
    assert float((sphere / sphere.std()).pow(4).mean()) == pytest.approx(kurtosis, abs=0.1)
    assert ball.max() <= 1 and float(ball.mean()) == pytest.approx(1 if norm == "linf" else 0.5, abs=0.06)
