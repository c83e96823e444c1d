"""Decode every file once, before training, and remember the outcome while the files stay as they are."""

import contextlib
import hashlib
import json
import logging
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fastcore_at.errors import InputError
from fastcore_at.files import replacing
from fastcore_at.loaders.cache import cache_folder
from fastcore_at.loaders.decoding import examine
from fastcore_at.loaders.parallel import in_order

logger = logging.getLogger("fastcore_at")

FOUND = np.dtype(
    [("height", "<i4"), ("width", "<i4"), ("is_plain_jpeg", "?"), ("peak", "u1"), ("checksum", "<u4")]
)
# Fewer files are checked faster than anyone would notice.
REMEMBERED_FROM = 2000
_FILES_PER_TASK = 64

Scan = tuple[np.ndarray, dict[int, str]]


def scan(paths: Sequence[str]) -> Scan:
    """A FOUND record for each file, and the causes of those that failed, by their place in `paths`."""
    if len(paths) < REMEMBERED_FROM:
        return _scan(paths)
    memo = cache_folder() / "scans" / f"{_state_of(paths)}.safetensors"
    with contextlib.ExitStack() as held:
        # The memo only saves time, so a cache that is read-only, full or damaged must not stop a run.
        with contextlib.suppress(OSError, SafetensorError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            # Of ranks that start together, one scans and the others wait for it.
            held.enter_context(FileLock(memo.with_suffix(".lock")))
            with safe_open(memo, "numpy") as stored:
                causes = dict(json.loads(stored.metadata()["causes"]))
                return stored.get_tensor("found").view(FOUND), causes
        logger.warning("Checking %s images. This is done once, until they change.", f"{len(paths):,}")
        found, causes = _scan(paths)
        with contextlib.suppress(OSError, SafetensorError), replacing(memo) as partial:
            save_file({"found": found.view(np.uint8)}, partial, {"causes": json.dumps(list(causes.items()))})
        return found, causes


def _scan(paths: Sequence[str]) -> Scan:
    found, causes = np.zeros(len(paths), FOUND), {}

    def check(first: int) -> dict[int, str]:
        failed = {}
        for index, path in enumerate(paths[first : first + _FILES_PER_TASK], first):
            try:
                content = Path(path).read_bytes()
                found[index] = (*examine(content), zlib.crc32(content))
            except (InputError, OSError) as error:
                failed[index] = getattr(error, "strerror", None) or str(error)
        return failed

    for failed in in_order(check, range(0, len(paths), _FILES_PER_TASK)):
        causes.update(failed)
    return found, causes


def _state_of(paths: Sequence[str]) -> str:
    """Changes when a file is added, removed, renamed, rewritten or given other permissions."""
    digest = hashlib.sha256(str(FOUND).encode())
    for path in paths:
        digest.update(os.fsencode(path))
        # A broken link has no state. The scan names it.
        with contextlib.suppress(OSError):
            status = os.stat(path)  # noqa: PTH116  A Path for each of a million files is slow.
            digest.update(f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
    return digest.hexdigest()[:32]
