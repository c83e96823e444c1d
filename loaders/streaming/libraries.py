"""What ffcv and DALI can read. Neither is imported until it is the loader in question."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch

from fastcore_at.kernels.fallback import abandon
from fastcore_at.loaders.beton.store import BetonStore
from fastcore_at.loaders.folders.files import FileStore
from fastcore_at.loaders.lazyset import Data, LazySet
from fastcore_at.loaders.parallel import Workers
from fastcore_at.loaders.streaming.assembly import Decoder


def _is_rgb_beton(data: Data) -> bool:
    return isinstance(data, LazySet) and isinstance(data.store, BetonStore) and not data.store.image.is_array


def _has_jpegs(data: Data) -> bool:
    store = data.store if isinstance(data, LazySet) else None
    if isinstance(store, BetonStore):
        return bool(store.is_jpeg.any())
    return isinstance(store, FileStore) and bool(store.is_plain_jpeg.any())


class Library(NamedTuple):
    name: str
    reads: Callable[[Data], bool]
    needs: str
    install: str

    def obstacle(self, data: Data) -> str | None:
        """Why it cannot load this set here."""
        if not self.reads(data):
            return f"it reads only {self.needs}"
        try:
            self._load()
        except (ImportError, OSError) as error:
            return f"it cannot be imported ({error}). {self.install}"
        return None

    def open(self, data: LazySet, batch_size: int, device: torch.device, workers: Workers) -> Decoder | None:
        """None leaves the set to our own reader."""
        try:
            return self._load()(data, batch_size, device, workers) if self.reads(data) else None
        except RuntimeError as error:
            # DALI imports anywhere. Only now does it find a driver too old for it, or a full GPU.
            abandon(f"the {self.name} loader", error)
            return None

    def _load(self) -> Callable[[LazySet, int, torch.device, Workers], Decoder]:
        module = importlib.import_module(f"{__package__}.{self.name}_decoder")
        return getattr(module, f"{self.name.title()}Decoder")


LIBRARIES = {
    "dali": Library(
        "dali",
        _has_jpegs,
        "JPEG images, in a folder or a .beton file",
        "Install fastcore-at[dali], or nvidia-dali-cuda120 for CUDA 12",
    ),
    "ffcv": Library(
        "ffcv",
        _is_rgb_beton,
        "a .beton file of RGB images, as `fastcore-at pack` writes",
        "Install OpenCV's and TurboJPEG's headers, then fastcore-at[ffcv]",
    ),
}
