import contextlib
import importlib
import os

import pytest

from fastcore_at import compat
from fastcore_at.engine.fusion import forced


def required(name):
    """`make test` installs the originals and sets the variable, so that no comparison skips unseen."""
    strict = os.environ.get("FASTCORE_AT_NEEDS_ORIGINALS") == "1"
    return importlib.import_module(name) if strict else pytest.importorskip(name)


@pytest.fixture
def theirs():
    return required("torchattacks")


@pytest.fixture
def pyautoattack():
    return required("pyautoattack")


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    # Under a graph idle slots run too.
    monkeypatch.setattr("fastcore_at.evaluation.oracles.default_slots", lambda judge, size: 8)
    yield
    compat.clear_cache()
    compat.set_precision("auto")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def captured(request):
    """A device on which calls are graph replays, of fused 16-bit passes where the model allows."""
    if request.param == "stand-in":
        request.getfixturevalue("graphs")
    with forced() if request.param == "stand-in" else contextlib.nullcontext():
        yield "cpu" if request.param == "stand-in" else "cuda"
