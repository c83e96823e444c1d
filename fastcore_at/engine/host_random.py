"""Tells an action's draws from the host's global generators apart from those of other threads."""

import pickle
import random
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from fastcore_at.engine.ranks import ALONE, Ranks

T = TypeVar("T")

_TRIES = 3
_QUIET_SECONDS = 0.05


def watch_draws(action: Callable[[], T], *, of_torch: bool = False, ranks: Ranks = ALONE) -> tuple[T, bool]:
    """The result of `action`, and whether it draws from Python, NumPy or, if asked, PyTorch's CPU generator.

    An action that draws does so at each try, so one quiet try clears it. Its draws are undone, unless some
    other thread is drawing too, which would then get the same numbers again.
    """

    def states() -> bytes:
        of_pytorch = torch.get_rng_state().numpy() if of_torch else None
        return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), of_pytorch))

    start = states()
    for _ in range(_TRIES):
        before, result, after = states(), action(), states()
        if not any(ranks.each(after != before)):
            return result, False
    time.sleep(_QUIET_SECONDS)
    if states() == after:
        python, numpy, pytorch = pickle.loads(start)
        random.setstate(python)
        np.random.set_state(numpy)
        if of_torch:
            torch.set_rng_state(torch.from_numpy(pytorch))
    return result, True
