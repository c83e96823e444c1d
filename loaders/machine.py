"""What this process may use: memory, cores, and a folder for downloads and the results of slow checks."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cache_folder() -> Path:
    return Path(os.environ.get("FASTCORE_AT_DATA") or "~/.cache/fastcore-at/data").expanduser()


@functools.cache
def memory_limit() -> int:
    """Half of the machine's or the container's memory, because holding samples out copies the set."""
    limits = (*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes"))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(size for (size,) in limits)]) // 2


def cores() -> int:
    """A container sees all of its host's cores, but may have the time of only a few."""
    quotas = (*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([len(os.sched_getaffinity(0)), *(math.ceil(time / period) for time, period in quotas)])


def _settings(controller: str, *files: str) -> Iterator[list[int]]:
    """The limits of our control group and of those above it. In version 2 the controller has no name."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            # A container's own group is mounted as the root, so the levels below that may be missing.
            with contextlib.suppress(OSError):
                words = " ".join((_GROUPS / controller / level / file).read_text() for file in files).split()
                # No limit is written "max" or "-1".
                if words[0].isdecimal():
                    yield [int(word) for word in words]
