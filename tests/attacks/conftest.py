import pytest

from fastcore_at import compat
from fastcore_at.attacks.square import Square


@pytest.fixture
def brief_square(monkeypatch):
    monkeypatch.setattr("fastcore_at.evaluation.suites.Square", lambda threat, steps=0: Square(threat, 30))
    yield
    compat.clear_cache()
