import numpy as np
import pytest
import torch
from torchvision.transforms import RandomResizedCrop

from fastcore_at.errors import InputError
from fastcore_at.loaders.order import Order, batch_sizes, evaluation_parts
from fastcore_at.loaders.streaming.crops import DRAWS, random_boxes


def batches(order, epoch=0):
    return np.split(order.indices(epoch), np.cumsum(order.sizes)[:-1])


def test_one_rank_keeps_the_order_that_saved_runs_have():
    assert Order(44, 16, seed=5).indices(2).tolist() == np.random.default_rng([5, 2]).permutation(44).tolist()
    assert [batch_sizes(n, 16) for n in (5, 32, 35, 36)] == [[5], [16, 16], [16, 16], [16, 16, 4]]


@pytest.mark.parametrize("world", [2, 3, 4])
def test_ranks_share_each_global_batch_equally_for_any_count(world):
    for samples in range(world, 60):
        orders = [Order(samples, 12, 1, rank, world) for rank in range(world)]
        assert all(order.sizes == orders[0].sizes and min(order.sizes) > 0 for order in orders)
        joined = np.concatenate([part for parts in zip(*map(batches, orders), strict=True) for part in parts])
        assert joined.tolist() == np.random.default_rng([1, 0]).permutation(samples)[: len(joined)].tolist()
        assert samples - len(joined) < 2 * world


def test_crops_do_not_depend_on_the_number_of_ranks():
    parts = [Order(40, 8, 0, rank, 2).crop_draws(1, 2, 3) for rank in range(2)]
    assert np.array_equal(np.concatenate(parts), Order(40, 8).crop_draws(1, 2, 3))
    assert not np.array_equal(Order(40, 8).crop_draws(1, 2, 3), Order(40, 8).crop_draws(2, 2, 3))


@pytest.mark.parametrize("extra", [7, 500])
def test_every_rank_has_the_share_of_extra_data_in_every_batch(extra):
    orders = [Order(90, 20, 0, rank, 2, extra, 0.7) for rank in range(2)]
    for order in orders:
        assert [int((batch >= 90).sum()) for batch in batches(order)[:4]] == [7] * 4
    counts = np.bincount(np.concatenate([order.indices(0) for order in orders]), minlength=90 + extra)
    assert len(counts) == 90 + extra and counts[:90].max() == 1 and np.ptp(counts[90:]) <= 1
    assert len(np.unique([orders[0].indices(epoch) for epoch in range(400)])) == 90 + extra


@pytest.mark.parametrize("samples, world", [(1, 3), (17, 1), (17, 2), (25, 3)])
def test_an_evaluation_pass_counts_each_sample_once(samples, world):
    parts = [part for rank in range(world) for part in evaluation_parts(samples, 8, rank, world)]
    assert sorted(np.concatenate(parts).tolist()) == list(range(samples)) and min(map(len, parts)) > 0


@pytest.mark.parametrize(
    "options, message",
    [
        ({"world": 3}, "multiple of 3"),
        ({"rank": 2, "world": 2}, "no rank 2"),
        ({"samples": 3, "world": 4}, "too few"),
        ({"batch_size": 0}, "at least 1"),
        ({"extra_share": 0.5}, "needs extra data"),
        ({"extra": 9}, "between 0 and 1"),
        ({"extra": 9, "extra_share": 0.99}, "both kinds"),
    ],
)
def test_an_impossible_order_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Order(**{"samples": 40, "batch_size": 8} | options)


@pytest.mark.parametrize("size", [(375, 500), (40, 900), (1, 1)])
def test_random_boxes_are_distributed_as_torchvisions(size):
    ours = random_boxes(np.tile(size, (20_000, 1)), np.random.default_rng(0).random((20_000, DRAWS)), 0.08)
    assert ours.min() >= 0 and ours[:, 2:].min() > 0 and (ours[:, :2] + ours[:, 2:] <= size).all()
    image = torch.empty(3, *size)
    theirs = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    for measure in (np.mean, np.std):
        assert np.allclose(measure(ours, 0), measure(theirs, 0), rtol=0.08, atol=0.5)
