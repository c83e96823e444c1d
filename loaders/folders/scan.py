"""Decode every file once, before training, and remember the outcome while the files stay as they are."""

import contextlib
import hashlib
import json
import logging
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np
from filelock import FileLock

from fastcore_at.files import replacing
from fastcore_at.loaders.decoding import MAX_FILE_BYTES, examine
from fastcore_at.loaders.guards import read_file
from fastcore_at.loaders.machine import cache_folder
from fastcore_at.loaders.parallel import in_order

logger = logging.getLogger("fastcore_at")

FOUND = np.dtype(
    [("height", "<i4"), ("width", "<i4"), ("is_plain_jpeg", "?"), ("peak", "u1"), ("checksum", "<u4")]
)
# Fewer files are checked faster than anyone would notice.
REMEMBERED_FROM = 2000
_FILES_PER_TASK = 64
_UNSUPPORTED = {".heic": "HEIC", ".heif": "HEIC", ".jxl": "JPEG XL"}
# Most of a small image's cost is in opening it, so a folder of such is decoded only once.
KEPT_BYTES = 256 << 20


class Scan(NamedTuple):
    """By place in the list of files."""

    found: np.ndarray
    causes: dict[int, str]
    """Of the files that failed."""
    pixels: dict[int, np.ndarray]
    """Of the files that were small enough to keep, unless the outcome was remembered."""


def scan(paths: Sequence[str]) -> Scan:
    if len(paths) < REMEMBERED_FROM:
        return _scan(paths)
    memo = cache_folder() / "scans" / f"{_state_of(paths)}.zip"
    with contextlib.ExitStack() as held:
        # The memo only saves time, so a cache that is read-only, full or damaged must not stop a run.
        with contextlib.suppress(Exception):
            memo.parent.mkdir(parents=True, exist_ok=True)
            # Of ranks that start together, one scans and the others wait for it.
            held.enter_context(FileLock(memo.with_suffix(".lock")))
            return _recall(memo, len(paths))
        logger.warning("Checking %s images. This is done once, until they change.", f"{len(paths):,}")
        outcome = _scan(paths)
        # A zip file, for its checksums.
        with contextlib.suppress(OSError), replacing(memo) as partial, ZipFile(partial, "w") as archive:
            archive.writestr("found", outcome.found.tobytes())
            archive.writestr("causes", json.dumps(list(outcome.causes.items())))
        return outcome


def _recall(memo: Path, count: int) -> Scan:
    with ZipFile(memo) as archive:
        found = np.frombuffer(archive.read("found"), FOUND).reshape(count)
        return Scan(found, dict(json.loads(archive.read("causes"))), {})


def _scan(paths: Sequence[str]) -> Scan:
    found, kept, causes = np.zeros(len(paths), FOUND), {}, {}

    def check(first: int) -> dict[int, str]:
        failed = {}
        for index, path in enumerate(paths[first : first + _FILES_PER_TASK], first):
            try:
                content = read_file(path, MAX_FILE_BYTES)
                facts, pixels = examine(content, KEPT_BYTES // len(paths))
                found[index] = (*facts, zlib.crc32(content))
                if pixels is not None:
                    kept[index] = pixels
            except (ValueError, OSError) as error:
                failed[index] = getattr(error, "strerror", None) or str(error)
                if isinstance(error, ValueError) and (kind := _UNSUPPORTED.get(Path(path).suffix.lower())):
                    failed[index] = f"{kind} is not supported. Convert it to JPEG or PNG"
        return failed

    for failed in in_order(check, range(0, len(paths), _FILES_PER_TASK)):
        causes.update(failed)
    return Scan(found, causes, kept)


def _state_of(paths: Sequence[str]) -> str:
    """Changes when a file is added, removed, renamed, rewritten or given other permissions."""
    digest = hashlib.sha256(str(FOUND).encode())
    for path in paths:
        digest.update(os.fsencode(path))
        # A broken link has no state. The scan names it.
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)  # noqa: PTH116  A Path for each of a million files is slow.
            digest.update(f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
    return digest.hexdigest()[:32]
