"""Layouts, pixel types, labels and names, through .npz files and (x, y) pairs."""

import numpy as np
import pytest
import torch
from PIL import Image

from fastcore_at.errors import InputError
from fastcore_at.loaders import ImageSet, guards, has_split, read_source
from tests.loaders.samples import assert_same, random_set

DATA = random_set()
X, Y = DATA.images, DATA.labels


@pytest.fixture
def save(tmp_path):
    def write(name="a.npz", **arrays):
        np.savez(tmp_path / name, **{"x_train": X, "y_train": Y} | arrays)
        return tmp_path / name

    return write


SAME_CONTENT = {
    "NCHW": {"x_train": X.transpose(0, 3, 1, 2)},
    "Fortran order": {"x_train": np.asfortranarray(X)},
    "int64": {"x_train": X.astype(np.int64)},
    "16-bit": {"x_train": X.astype(np.uint16) * 257},
    "big-endian 16-bit": {"x_train": (X.astype(np.uint16) * 257).astype(">u2")},
    "float64": {"x_train": X / 255},
    "float32 by the reciprocal": {"x_train": X * np.float32(1 / 255)},
    "float16": {"x_train": (X / 255).astype(np.float16)},
    "label column": {"y_train": Y[:, None].astype(np.uint8)},
    "float labels": {"y_train": Y.astype(np.float32)},
}


@pytest.mark.parametrize("form", SAME_CONTENT)
def test_every_form_of_the_same_content_reads_alike(save, form):
    assert_same(read_source(save(**SAME_CONTENT[form])), DATA)


def test_grey_and_boolean_images(save):
    assert_same(read_source(save(x_train=X[..., 0])), ImageSet(X[..., :1], Y))
    assert_same(read_source(save(x_train=X > 99)), ImageSet(np.where(X > 99, 255, 0).astype(np.uint8), Y))


def test_values_off_the_grid_are_kept(save):
    deep = X.astype(np.uint16) * 256 + 1
    assert_same(read_source(save(x_train=deep)), ImageSet(deep.astype(np.float32) / 65535, Y))
    late = random_set(200, (32, 32, 3))
    floats = late.images * np.float32(1 / 255)
    floats[-1, -1, -1, -1] = 0.5
    assert_same(read_source((floats, late.labels)), ImageSet(floats, late.labels))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_train": X.astype(np.float32)}, r"to 255, outside \[0, 1\]. Divide"),
        ({"x_train": X / 127.5 - 1}, "normalisation lives in the model"),
        ({"x_train": X / 255 + 1e-4}, r"outside \[0, 1\]"),
        ({"x_train": np.where(X > 250, np.nan, 0.5)}, "NaN"),
        ({"x_train": X.astype(np.int32) + 1}, r"to 256, outside \[0, 255\]"),
        ({"x_train": X.astype(np.int8)}, r"outside \[0, 255\]"),
        ({"x_train": X.astype(np.uint16)}, "uint16 pixels are ambiguous"),
        ({"x_train": X.astype(np.complex64)}, "complex64"),
        ({"x_train": X.astype(object)}, "x_train holds pickled objects"),
        ({"x_train": X.reshape(12, -1)}, r"shape \(12, 90\)"),
        ({"x_train": X[:, :3]}, r"\(3, 5, 3\) is ambiguous"),
        ({"x_train": X[:0], "y_train": Y[:0]}, "empty"),
        ({"x_train": X[:, :, :0, 0]}, "empty"),
        ({"y_train": Y[1:]}, "12 images but 11 labels"),
        ({"y_train": Y - 1}, "label -1 is negative"),
        ({"y_train": Y + 0.5}, "label 0.5 is not"),
        ({"y_train": Y * np.nan}, "label nan is not"),
        ({"y_train": np.full(12, 2**64 - 1, np.uint64)}, "label 18446744073709551615 is not"),
        ({"y_train": np.eye(3)[Y]}, "one-hot"),
        ({"y_train": Y.astype(str)}, "must be class numbers"),
        ({"class_names": ["a", "b"]}, "label 2 is past the 2 class names"),
        ({"class_names": "abc"}, "one name for each class"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(save, arrays, cause):
    with pytest.raises(InputError, match=rf"a\.npz: .*{cause}"):
        read_source(save(**arrays))


def test_splits_and_class_names(save):
    path = save(x_test=X[:2], y_test=Y[:2], class_names=[b"a", b"b", b"c", b"d"])
    test = read_source(str(path), "test")
    assert_same(test, DATA.take([0, 1]))
    assert has_split(path, "test") and (test.class_names, test.num_classes) == (tuple("abcd"), 4)
    assert not has_split(save(), "test")
    with pytest.raises(InputError, match=r"no array named x_test. It holds: x_train, y_train"):
        read_source(save(), "test")


def test_damaged_and_oversized_files(save, monkeypatch):
    path = save()
    content = path.read_bytes()
    for spoiled, cause in [(content[:-40], "cut short"), (content.replace(X[3].tobytes(), bytes(90)), "CRC")]:
        path.write_bytes(spoiled)
        with pytest.raises(InputError, match=cause):
            read_source(path)
    monkeypatch.setattr(guards, "memory_limit", lambda: 100)
    with pytest.raises(InputError, match="too large for memory"):
        read_source(save())


@pytest.mark.parametrize(
    ("name", "shape", "classes", "kind"),
    [
        ("cifar10", (32, 32, 3), 10, "cifar10"),
        ("CIFAR-10-train", (32, 32, 3), 10, "cifar10"),
        ("cifar_train", (32, 32, 3), 10, "cifar10"),
        ("cifar_train", (32, 32, 3), 100, "cifar100"),
        ("my_cifar100_raw", (32, 32, 3), 100, "cifar100"),
        ("tiny_imagenet", (64, 64, 3), 200, "tiny-imagenet"),
        ("digits", (8, 8, 1), 10, "digits"),
        ("cifar-100", (32, 32, 3), 10, None),
        ("cifar-10", (32, 32, 3), 100, None),
        ("cifar10", (28, 28, 1), 10, None),
        ("cifarlike_signs", (32, 32, 3), 10, None),
        ("svhn", (32, 32, 3), 10, "svhn"),
        ("mnist", (28, 28, 1), 10, "mnist"),
        ("fashion-mnist", (28, 28, 1), 10, None),
        ("gtsrb", (48, 48, 3), 43, "gtsrb"),
        ("imagenet", (32, 32, 3), 1000, None),
    ],
)
def test_a_name_is_believed_only_if_the_data_fits(save, name, shape, classes, kind):
    path = save(f"{name}.npz", x_train=np.zeros((2, *shape), np.uint8), y_train=[0, classes - 1])
    assert read_source(path).kind == kind


def test_tensors_and_read_only_arrays():
    tensor = (torch.from_numpy(X).permute(0, 3, 1, 2) / 255).requires_grad_()
    assert_same(read_source((tensor, torch.from_numpy(Y))), DATA)
    assert_same(read_source((np.broadcast_to(X, X.shape), Y.tolist()), "test"), DATA)
    assert not has_split((X, Y), "test")


def test_tensors_are_channels_first_where_the_shape_is_unclear():
    assert read_source((torch.zeros(2, 3, 5, 2), [0, 1])).shape == (3, 5, 2)
    assert read_source((np.zeros((2, 13, 8, 8)), [0, 1])).shape == (13, 8, 8)


def test_image_size_resizes_the_short_side_and_crops_the_centre():
    data = random_set(3, (16, 24, 3))
    np.testing.assert_array_equal(read_source(data, image_size=16).images, data.images[:, :, 4:20])
    by_pillow = [Image.fromarray(x[:, 4:20]).resize((8, 8), Image.Resampling.BILINEAR) for x in data.images]
    assert np.abs(read_source(data, image_size=8).images - np.array(by_pillow, int)).max() <= 1
    floats = read_source(random_set(dtype=np.float32), image_size=7).images
    assert floats.dtype == np.float32 and 0 <= floats.min() < floats.max() <= 1


def test_the_fingerprint_sees_pixels_shape_and_labels():
    changed = X.copy()
    changed[-1, -1, -1, -1] ^= 1
    sets = [DATA, ImageSet(changed, Y), ImageSet(X.reshape(12, 5, 6, 3), Y), ImageSet(X, Y[::-1])]
    assert len({data.fingerprint() for data in sets}) == 4
    assert ImageSet(X, Y, tuple("abc"), "digits").fingerprint() == DATA.fingerprint()


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("cifar11", {}, "cifar11: no such file or data set. A source is cifar10, "),
        (__file__, {}, "not a kind of data"),
        (X, {}, "the ndarray: not a data source"),
        (DATA, {"split": "val"}, "unknown split 'val'"),
        (DATA, {"image_size": 0}, "image_size must be"),
        (DATA.take([]), {}, "empty"),
        (ImageSet(X.astype(np.float32), Y), {}, r"outside \[0, 1\]"),
    ],
)
def test_bad_arguments(source, options, cause):
    with pytest.raises(InputError, match=cause):
        read_source(source, **options)
