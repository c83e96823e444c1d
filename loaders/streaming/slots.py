"""The buffers that carry a batch from a loader's threads to the step."""

from typing import NamedTuple

import torch
from torch import Tensor


class Buffers(NamedTuple):
    images: Tensor
    """N x H x W x C, in the order in which they were decoded."""
    facts: Tensor
    """3 x N: for each sample of the batch, its row in `images`, its label and its index."""

    @classmethod
    def zeros(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, pinned: bool = False
    ) -> "Buffers":
        # Other threads write to them, which they may not do to a tensor from inference mode.
        with torch.inference_mode(False):
            return cls(
                torch.zeros(shape, dtype=dtype, device=device, pin_memory=pinned),
                torch.zeros((3, shape[0]), dtype=torch.int64, device=device, pin_memory=pinned),
            )


class Slot:
    """One batch on its way: pinned memory, then the device by the copy stream, then the fixed inputs.

    A loader's thread calls `claim`, `upload` and `seal` with the copy stream current. It waits only on
    events, so that it never waits for more of the step's work than it must.
    """

    def __init__(self, inputs: Buffers, copy_stream: torch.cuda.Stream | None) -> None:
        shape, dtype, device = inputs.images.shape, inputs.images.dtype, inputs.images.device
        self._inputs, self._copy_stream = inputs, copy_stream
        self.host = self.device = Buffers.zeros(shape, dtype, torch.device("cpu"), copy_stream is not None)
        if copy_stream is not None:
            self.device = Buffers.zeros(shape, dtype, device)
            for tensor in self.device:
                tensor.record_stream(copy_stream)
            self._uploaded, self._delivered = torch.cuda.Event(blocking=True), torch.cuda.Event(blocking=True)
            # The zeros are written on this stream.
            self._delivered.record(torch.cuda.current_stream(device))

    def claim(self) -> None:
        """Wait until nothing reads the last batch any more."""
        if self._copy_stream is not None:
            self._uploaded.synchronize()
            self._delivered.synchronize()

    def upload(self, rows: slice) -> None:
        if self._copy_stream is not None:
            self.device.images[rows].copy_(self.host.images[rows], non_blocking=True)

    def seal(self) -> None:
        if self._copy_stream is not None:
            self.device.facts.copy_(self.host.facts, non_blocking=True)
            self._uploaded.record(self._copy_stream)

    def deliver(self) -> None:
        """Copy to the fixed inputs, behind the last step on the caller's stream. The host does not wait."""
        if self._copy_stream is not None:
            stream = torch.cuda.current_stream(self._copy_stream.device)
            stream.wait_event(self._uploaded)
        for fixed, staged in zip(self._inputs, self.device, strict=True):
            fixed.copy_(staged)
        if self._copy_stream is not None:
            self._delivered.record(stream)
            # It need not be the stream that they were made on, which could reuse them once they are freed.
            for tensor in (*self._inputs, *self.device):
                tensor.record_stream(stream)
