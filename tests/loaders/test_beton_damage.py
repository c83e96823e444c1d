import gzip
import struct

import pytest

from fastcore_at.errors import InputError
from fastcore_at.loaders import BetonFile, guards, read_source
from fastcore_at.loaders.beton import layout
from fastcore_at.loaders.beton.layout import Field, FieldType
from tests.loaders.samples import IMAGE, LABEL, build_beton, jpeg, random_set, raw

PICTURES = random_set(4, (8, 8, 3)).images
FIRST_RECORD = layout.records_start(2)


def patch(offset, code, *values):
    new = struct.pack(code, *values)
    return lambda content: content[:offset] + new + content[offset:][len(new) :]


@pytest.fixture
def path(tmp_path):
    samples = [(raw(pixels), index) for index, pixels in enumerate(PICTURES)]
    return build_beton(tmp_path / "bad.beton", [IMAGE, LABEL], samples)


DAMAGE = {
    "empty": (lambda content: b"", "only 0 bytes"),
    "cut in the header": (lambda content: content[:10], "cut short"),
    "cut in the data": (lambda content: content[:-200], "cut short"),
    "cut in a table entry": (lambda content: content[:-5], "cut short"),
    "cut between table entries": (lambda content: content[:-24], "sample 3 .* cut"),
    "cut before the table": (lambda content: content[:-96], "sample 0 .* cut"),
    "text": (lambda content: b"<html>404: this is not the file</html>", "not a .beton"),
    "gzipped": (gzip.compress, "gunzip"),
    "old version": (patch(0, "<H", 1), "claims version 1"),
    "unfinished": (patch(16, "<Q", 0), "unfinished"),
    "no fields": (patch(2, "<H", 0), "claims 0 fields"),
    "absurd fields": (patch(2, "<H", 65535), "claims 65,535 fields"),
    "absurd samples": (patch(8, "<Q", 2**64 - 1), "more than the file can hold"),
    "no samples": (patch(8, "<Q", 0), "empty"),
    "too few samples": (patch(8, "<Q", 3), "more than the 3 samples"),
    "shared bytes": (patch(-16, "<Q", FIRST_RECORD + 97), "overlap"),
    "absurd label": (patch(FIRST_RECORD + 16, "<q", 2**31), "label 2147483648 is not a class number"),
    "custom field": (patch(24, "B", 255), "custom or unknown type 255"),
    "repeated name": (patch(25, "5s", b"label"), "distinct names"),
    "bad mode": (patch(FIRST_RECORD, "B", 7), "neither raw nor JPEG"),
    "bad size": (patch(FIRST_RECORD + 1, "<HH", 65535, 65535), "size does not match"),
    "pointer past the end": (patch(FIRST_RECORD + 5, "<Q", 2**64 - 1), "sample 0 has a pointer"),
    "pointer off by one": (patch(FIRST_RECORD + 5, "<Q", FIRST_RECORD + 97), "sample 0 has a pointer"),
    "pointer to another sample": (patch(FIRST_RECORD + 5, "<Q", FIRST_RECORD + 96 + 192), "has a pointer"),
    "allocation past the end": (patch(-8, "<Q", 2**63 - 1), "leads outside the data"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named(path, damage):
    spoil, cause = DAMAGE[damage]
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=cause) as refusal:
        read_source(path)
    assert str(refusal.value).startswith(f"{path}: ")
    assert str(refusal.value).count(str(path)) == 1


def test_a_missing_file_is_named(tmp_path):
    for read in (BetonFile, read_source):
        with pytest.raises(InputError, match=r"(?i)gone.beton: no such file"):
            read(tmp_path / "gone.beton")


def test_a_gzipped_name_gets_the_fix(path):
    zipped = path.with_suffix(".beton.gz")
    zipped.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(InputError, match="gunzip"):
        read_source(zipped)


@pytest.mark.parametrize(("record_side", "cause"), [(8, "claims 60000x60000"), (60000, "JPEG of over")])
def test_a_jpeg_bomb_is_refused_before_decoding(path, record_side, cause):
    mode, _, _, payload = jpeg(PICTURES[0])
    bomb = patch(payload.index(b"\xff\xc0") + 5, ">HH", 60000, 60000)(payload)
    build_beton(path, [IMAGE, LABEL], [((mode, record_side, record_side, bomb), 0)])
    with pytest.raises(InputError, match=f"sample 0.*{cause}"):
        read_source(path)


def test_a_cut_jpeg_names_its_sample(path):
    *slot, payload = jpeg(PICTURES[0])
    build_beton(path, [IMAGE, LABEL], [((*slot, payload), 0), ((*slot, payload[:-30]), 1)])
    with pytest.raises(InputError, match="sample 1: damaged JPEG"):
        read_source(path)


def test_an_array_of_objects_is_refused(path):
    build_beton(path, [Field("image", FieldType.NDARRAY, (1, 1), "|O"), LABEL], [(bytes(8), 0)])
    with pytest.raises(InputError, match="plain numbers"):
        BetonFile(path)


def test_the_memory_limit_applies_to_the_resized_set(path, monkeypatch):
    monkeypatch.setattr(guards, "memory_limit", lambda: PICTURES.nbytes - 1)
    with pytest.raises(InputError, match=r"bad.beton: too large for memory"):
        read_source(path)
    assert read_source(path, image_size=4).shape == (3, 4, 4)
