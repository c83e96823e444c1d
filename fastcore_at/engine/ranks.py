"""The processes that share a step. Alone, every operation here does nothing and launches nothing."""

import contextlib
import datetime
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from fastcore_at.errors import FastcoreError

T = TypeVar("T")

# A rank may wait long for one that reads data or attacks. A dead one closes its connections at once.
_PATIENCE = datetime.timedelta(days=1)


class RankLost(FastcoreError):
    """Another process of the job has died or cannot be reached."""


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # gloo raises no type of its own.
        if not isinstance(error, distributed.DistNetworkError) and "gloo/transport" not in str(error):
            raise
        raise RankLost(
            "Another rank has died, or cannot be reached. Its own output says why. "
            "The same command resumes from the last save."
        ) from error


@functools.cache
def _host_group(group: Any) -> Any:
    """The host's decisions travel by gloo, so that they never wait for a device."""
    members, is_part = distributed.get_process_group_ranks(group), group is not distributed.group.WORLD
    return distributed.new_group(members, _PATIENCE, "gloo", use_local_synchronization=is_part)


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


class Ranks:
    """`group` is a process group. All its ranks must make the same calls, in the same order."""

    def __init__(self, group: Any = None) -> None:
        self._group, self._host = group, None if group is None else _host_group(group)
        self.rank: int = 0 if group is None else group.rank()
        self.world: int = 1 if group is None else group.size()
        self.sizes: Sequence[int] = (1,) * self.world
        """Each rank's part of the batch in hand. Equal parts may be given as any one number."""

    @property
    def joined(self) -> bool:
        return self._group is not None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> float:
        return self.sizes[self.rank] / sum(self.sizes)

    @property
    def can_be_captured(self) -> bool:
        return not self.joined or "nccl" in distributed.get_backend(self._group)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Inside, this rank acts as if alone: it may fail, or take more steps than another."""
        group, self._group = self._group, None
        try:
            yield
        finally:
            self._group = group

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on one rank, it does on all. Lack of memory keeps its type."""
        try:
            yield
        except RankLost:
            raise
        except Exception as cause:
            self.each((isinstance(cause, torch.OutOfMemoryError), str(cause)))
            raise
        failures: list[Any] = self.each(None)
        for rank, failure in enumerate(failures):
            if failure is not None:
                kind = torch.OutOfMemoryError if failure[0] else RuntimeError
                raise kind(f"on rank {rank}: {failure[1]}")

    def prepare_capture(self, device: torch.device) -> None:
        """NCCL's watchdog polls the events of earlier calls ten times a second. Let it finish with them."""
        if self.joined and device.type == "cuda":
            torch.cuda.synchronize(device)
            time.sleep(0.3)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.joined:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            self.add_up(tensor)
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        """Weighted by the ranks' parts of the batch."""
        return self.sum(tensor * self.share) if self.joined else tensor

    def add_up(self, flat: Tensor) -> None:
        if self.joined:
            with _talking():
                distributed.all_reduce(flat, group=self._group)

    def start_adding_up(self, flat: Tensor) -> Callable[[], None]:
        """Runs beside the current stream, until the result is called."""
        with _talking():
            work = distributed.all_reduce(flat, group=self._group, async_op=True) if self.joined else None

        def finish() -> None:
            if work is not None:
                with _talking():
                    work.wait()

        return finish

    @torch.no_grad()
    def average(self, tensors: Sequence[Tensor], dtype: torch.dtype = torch.float64) -> None:
        """`mean`, in place and in one message. In float64, equal float32 values come back unchanged."""
        if not (self.joined and tensors):
            return
        # Type by type, since one tensor of another would cost a launch for each.
        groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            groups[tensor.dtype].append(_in_memory_order(tensor))
        joined = [torch.cat([each.reshape(-1) for each in group]).to(dtype) for group in groups.values()]
        flat = torch.cat(joined) if len(joined) > 1 else joined[0]
        self.add_up(flat.mul_(self.share))
        for (kind, group), part in zip(groups.items(), flat.split(list(map(len, joined))), strict=True):
            pieces = (
                (part if kind.is_floating_point else part.round()).to(kind).split([t.numel() for t in group])
            )
            torch._foreach_copy_(group, [piece.view_as(t) for piece, t in zip(pieces, group, strict=True)])

    def rows(self, tensor: Tensor) -> Tensor:
        """From a row for each of this rank's samples, those of the whole batch."""
        if not self.joined:
            return tensor
        is_even, own = len(set(self.sizes)) == 1, tensor.contiguous()
        if not is_even:
            own = torch.cat((own, own.new_zeros(max(self.sizes) - len(own), *own.shape[1:])))
        whole = own.new_empty(self.world, *own.shape)
        with _talking():
            distributed.all_gather(list(whole), own, group=self._group)
        if is_even:
            return whole.flatten(0, 1)
        return torch.cat([part[:size] for part, size in zip(whole, self.sizes, strict=True)])

    @torch.no_grad()
    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        """Give `tensors` the values that they have on rank 0."""
        for tensor in tensors if self.joined else ():
            dense = _in_memory_order(tensor)
            sent = dense.contiguous()
            with _talking():
                distributed.broadcast(sent, group=self._group, group_src=0)
            if sent is not dense:
                dense.copy_(sent)

    def most(self, *numbers: int) -> list[int]:
        """On the host: the largest of each that any rank has."""
        if not self.joined:
            return list(numbers)
        held = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        with _talking():
            distributed.all_reduce(held, distributed.ReduceOp.MAX, self._host)
        return held.tolist()

    def each(self, value: T) -> list[T]:
        """On the host: every rank's value, in order."""
        values = [value] * (self.world if self.joined else 1)
        if self.joined:
            with _talking():
                distributed.all_gather_object(values, value, self._host)
        return values

    def lead(self, action: Callable[[], T]) -> T:
        """Rank 0 alone calls `action`. All get its result, or raise its error."""
        if not self.joined:
            return action()
        message: list[Any] = [None, None]
        if self.leads:
            try:
                with self.apart():
                    message[0] = action()
            except (FastcoreError, OSError) as error:
                message[1] = error
        own = tuple(message)
        with _talking():
            distributed.broadcast_object_list(message, group=self._host, group_src=0)
        result, failure = own if self.leads else message
        if failure is not None:
            raise failure
        return result


ALONE = Ranks()
