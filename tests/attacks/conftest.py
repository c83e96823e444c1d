import pytest

from fastcore_at import compat
from fastcore_at.attacks.square import Square


@pytest.fixture
def brief_square(monkeypatch):
    for module in ("evaluation.suites", "compat.suite"):
        monkeypatch.setattr(f"fastcore_at.{module}.Square", lambda threat, steps=0: Square(threat, 30))
    yield
    compat.clear_cache()
