"""Where downloads and the results of slow checks are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("FASTCORE_AT_DATA") or "~/.cache/fastcore-at/data").expanduser()
