"""What happens when a fast path cannot be built, or fails its check."""

import logging
import os

logger = logging.getLogger("fastcore_at")

abandoned: dict[str, str] = {}
"""Each path given up in this process, with the first reason."""

_warned: set[str] = set()


class FastPathError(RuntimeError):
    """A fast path gave a wrong result, or was abandoned under FASTCORE_AT_STRICT=1."""


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        logger.warning(message)


def abandon(path: str, cause: Exception) -> None:
    """Say once why `path` gives way to the next slower one. In strict mode, raise instead."""
    if os.environ.get("FASTCORE_AT_STRICT") == "1":
        raise FastPathError(f"{path}: {cause}") from cause
    if path not in abandoned:
        abandoned[path] = str(cause).strip().split("\n\n")[0] or type(cause).__name__
        logger.warning("Not using %s, so this will be slower: %s", path, abandoned[path])
