import gzip

import numpy as np
import pytest


@pytest.fixture(scope="session")
def expected(outside_data):
    """What ffcv's own loader read from the files that its own writer made."""
    with np.load(outside_data / "beton" / "expected.npz") as arrays:
        return dict(arrays)


@pytest.fixture
def ffcv_file(outside_data, tmp_path):
    """A writable copy of one of ffcv's files."""

    def unpack(name):
        plain, copy = outside_data / "beton" / f"{name}.beton", tmp_path / f"{name}.beton"
        zipped = plain.with_suffix(".beton.gz")
        copy.write_bytes(plain.read_bytes() if plain.exists() else gzip.decompress(zipped.read_bytes()))
        return copy

    return unpack
