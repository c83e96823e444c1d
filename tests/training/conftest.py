import pytest

import fastcore_at as fat
from fastcore_at.loaders import pack
from tests.support.tiny import stripes


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pack(stripes(), tmp_path / "stripes.beton")
    return tmp_path


@pytest.fixture
def train(workdir):
    """A quick run: 87 training images, so five full batches and a short one."""
    defaults = {"data": "stripes.beton", "model": "resnet8", "epochs": 2, "batch_size": 16, "out": "run"}
    return lambda **settings: fat.train(**{**defaults, **settings})
