"""The run that a measured step is part of."""

from typing import Any

EPOCHS = 100
STEADY_EPOCH = 6
"""No method resets its state in it, and every term of every loss is switched on."""
BATCHES_PER_EPOCH = 1_000_000
"""So many that no race leaves its epoch, and a multiple of each method's period."""
STEADY_BATCH = STEADY_EPOCH * BATCHES_PER_EPOCH
STEADY_LESSON = 3
"""The middle of CAT's curriculum, which opens with no attack at all."""


def steady_options(method: str) -> dict[str, Any]:
    """What puts a method in mid-run, where the clock alone does not."""
    return {"first_lesson": STEADY_LESSON} if method == "cat" else {}
