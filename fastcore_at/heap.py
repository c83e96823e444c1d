"""Memory settings for a process of our own. A library call leaves its caller's process alone."""

import atexit
import ctypes
import gc
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def tune() -> None:
    _keep_freed_memory()
    # PyTorch's imports make a great many objects that never die. Searching them in each full collection, and
    # at the exit, costs a third of a short command. Young garbage is collected as ever.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def _keep_freed_memory() -> None:
    """glibc gives activations back to the system after each pass, and faulting them in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)
