import functools

import pytest

from fastcore_at.attacks.square import Square


@pytest.fixture
def short_square(monkeypatch):
    monkeypatch.setattr("fastcore_at.evaluation.suites.Square", functools.partial(Square, steps=150))
