import numpy as np
import pytest

from fastcore_at.errors import InputError
from fastcore_at.loaders import ImageSet, check_labels, hold_out, stratified_order


def numbered(labels, class_names=None):
    """A set in which each image's one pixel is its index."""
    return ImageSet(np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1, 1), labels, class_names)


@pytest.mark.parametrize("labels", [range(10), range(1, 11), [0, 9], [3, 5], range(0, 100, 3)])
def test_absent_classes_are_fine(labels):
    assert check_labels(numbered(list(labels)), "mine") is None


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([4, 4], r"two classes.*\[4\]"),
        ([*range(10), 9999], "label 9999"),
        ([*range(10), 255], "label 255"),
        ([*range(100), 255], "label 255"),
        ([0, 1, 2**20 - 1], f"label {2**20 - 1}"),
        ([2019, 2020, 2021], "label 2019"),
    ],
)
def test_other_numbers_are_not_taken_for_classes(labels, cause):
    with pytest.raises(InputError, match=f"mine: .*{cause}"):
        check_labels(numbered(labels), "mine")


def test_class_names_vouch_for_sparse_labels():
    assert check_labels(numbered([0, 99], tuple(map(str, range(100)))), "mine") is None


@pytest.mark.parametrize(("sizes", "slack"), [([20] * 10, 1), ([150, 60, 30, 10], 3), ([500, 3, 1], 2)])
def test_every_prefix_is_stratified(sizes, slack):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    order = stratified_order(labels, seed=1)
    assert sorted(order) == list(range(len(labels)))
    assert len(set(labels[order[: len(sizes)]])) == len(sizes)
    counts = np.eye(len(sizes))[labels[order]].cumsum(0)
    fair = np.outer(np.arange(1, len(labels) + 1), sizes) / len(labels)
    assert np.abs(counts - fair).max() <= slack
    assert (order == stratified_order(labels, seed=1)).all()
    assert (order != stratified_order(labels, seed=2)).any()


def test_hold_out_partitions_the_set_in_proportion():
    data = numbered(np.repeat([0, 1, 2], [100, 60, 40]), tuple("abc"))
    train, held = hold_out(data, 20, seed=0)
    assert np.bincount(held.labels).tolist() == [10, 6, 4]
    assert held.images.ravel().tolist() == stratified_order(data.labels, 0)[:20].tolist()
    assert train.images.ravel().tolist() == sorted(set(range(200)) - set(held.images.ravel().tolist()))
    assert (train.labels == data.labels[train.images.ravel()]).all()
    assert train.class_names == held.class_names == data.class_names


def test_hold_out_leaves_every_class_a_training_sample():
    data = numbered([0, 0, 0, 1, 1, 2])
    for count in range(4):
        train, held = hold_out(data, count, seed=count)
        assert (set(train.labels), len(held)) == ({0, 1, 2}, count)
    with pytest.raises(InputError, match="cannot hold out 4 of 6"):
        hold_out(data, 4, seed=0)
