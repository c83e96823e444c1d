import json

import numpy as np
import pytest

from fastcore_at.errors import InputError
from fastcore_at.loaders import BetonFile, has_split, read_source
from fastcore_at.loaders.beton.layout import Field, FieldType
from tests.loaders.samples import IMAGE, LABEL, build_beton, random_set, raw

JPEG_DECODER_LEVELS = 8


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("cifar10_raw", 512),
        ("renamed_swapped", 64),
        ("ndarray_image", 64),
        ("extra_fields", 64),
        ("two_workers", 64),
    ],
)
def test_lossless_files_of_ffcv_read_exactly(ffcv_file, expected, name, count):
    data = read_source(ffcv_file(name))
    np.testing.assert_array_equal(data.images, expected["images"][:count], strict=True)
    np.testing.assert_array_equal(data.labels, expected["labels"][:count], strict=True)
    assert data.kind == ("cifar10" if name == "cifar10_raw" else None)


def test_jpeg_file_reads_as_ffcv_decodes_it(ffcv_file, expected):
    data = read_source(ffcv_file("cifar10_jpg"))
    assert np.abs(data.images.astype(int) - expected["jpg_images"]).max() <= JPEG_DECODER_LEVELS
    np.testing.assert_array_equal(data.labels, expected["labels"][:64])


def test_each_sample_has_its_own_size_and_mode(ffcv_file, expected):
    samples = list(BetonFile(ffcv_file("variable_mixed")))
    pictures = np.split(expected["variable_pixels"], expected["variable_offsets"][1:-1])
    for sample, pixels, size, is_raw in zip(
        samples, pictures, expected["variable_hw"], expected["variable_mode"], strict=True
    ):
        assert sample["image"].shape == (*size, 3)
        error = np.abs(sample["image"].ravel().astype(int) - pixels).max()
        assert error <= (0 if is_raw else JPEG_DECODER_LEVELS)
    assert [sample["label"] for sample in samples] == expected["labels"][:64].tolist()


def test_mixed_sizes_are_brought_to_one(ffcv_file):
    path = ffcv_file("variable_mixed")
    side = int(np.median([min(sample["image"].shape[:2]) for sample in BetonFile(path)]))
    assert read_source(path).shape == (3, side, side)
    assert read_source(path, image_size=24).images.shape == (64, 24, 24, 3)


def test_every_field_type(ffcv_file, expected):
    file = BetonFile(ffcv_file("extra_fields"))
    blobs = np.split(expected["extra_blob"], expected["extra_blob_offsets"][1:-1])
    assert len(file) == 64
    for index in range(64):
        sample = file[index]
        assert (sample["index"], sample["weight"]) == (index, expected["extra_weight"][index])
        assert sample["blob"] == blobs[index].tobytes()
        assert sample["meta"] == json.loads(expected["extra_meta"][index])
        np.testing.assert_array_equal(sample["soft"], expected["extra_soft"][index], strict=True)
        np.testing.assert_array_equal(
            sample["a_very_long_fiel"], expected["extra_tensor"][index], strict=True
        )
    some = np.array([40, 2, 2, 63])
    np.testing.assert_array_equal(file.read_many("soft", some), expected["extra_soft"][some])
    np.testing.assert_array_equal(file.read_many("image", some), expected["images"][some])
    assert file.read_many("soft", some[:0]).shape == (0, 10)
    with pytest.raises(InputError, match="no one shape"):
        file.read_many("blob")


def test_an_empty_payload_may_share_its_pointer(tmp_path):
    pixels = random_set().images[0]
    fields = [Field("blob", FieldType.BYTES), IMAGE]
    file = BetonFile(build_beton(tmp_path / "a.beton", fields, [(b"", raw(pixels)), (b"ab", raw(pixels))]))
    assert [sample["blob"] for sample in file] == [b"", b"ab"]
    np.testing.assert_array_equal(file[0]["image"], pixels)


def test_a_file_is_one_unnamed_split(tmp_path):
    path = build_beton(tmp_path / "a.beton", [IMAGE, LABEL], [(raw(random_set().images[0]), 4)])
    assert has_split(path, "train") and not has_split(path, "test")
    assert read_source(path, "test").labels.tolist() == [4]


@pytest.mark.parametrize(
    ("others", "outcome"),
    [
        ([(Field("index", FieldType.INT), 0), (Field("species", FieldType.INT), 7)], 7),
        ([(Field("coarse", FieldType.INT), 1), (Field("label", FieldType.FLOAT), 7.0)], 7),
        ([(Field("y", FieldType.NDARRAY, (1,)), b"\x07")], 7),
        ([(Field("fine", FieldType.INT), 7), (Field("coarse", FieldType.INT), 1)], "cannot tell which field"),
        ([(Field("index", FieldType.INT), 0)], "cannot tell which field"),
        (
            [(Field("label", FieldType.NDARRAY, (2,)), b"01"), (Field("n", FieldType.INT), 1)],
            "one class number",
        ),
        ([(LABEL, -1)], "label -1 is negative"),
    ],
)
def test_the_label_field_is_never_guessed(tmp_path, others, outcome):
    fields, values = zip((IMAGE, raw(random_set().images[0])), *others, strict=True)
    path = build_beton(tmp_path / "a.beton", fields, [values])
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            read_source(path)
    else:
        assert read_source(path).labels.tolist() == [outcome]
