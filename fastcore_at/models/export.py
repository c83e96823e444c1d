"""Writes a checkpoint's model as a torch.export program, which needs none of our code."""

import io
import math
from pathlib import Path

import torch
from torch import nn

from fastcore_at.errors import InputError, is_out_of_memory
from fastcore_at.files import replacing
from fastcore_at.models.checkpoint import find_checkpoint, is_ours
from fastcore_at.models.loading import open_checkpoint

# The trace would specialise on a batch of one.
_TRACED_BATCH = 2
_CHECKED_BATCHES = (1, 3)
_MOST_VALUES = 2**24


def export(
    source: str | Path, out: str | Path, checkpoint: str = "best", *, model: nn.Module | str | None = None
) -> tuple[int, ...]:
    """Write the eval-mode model of a run or checkpoint to `out`, and return the shape of its images."""
    out, path = Path(out).expanduser(), find_checkpoint(source, checkpoint)
    if out.suffix != ".pt2" or out.is_dir() or not out.parent.is_dir():
        raise InputError(f"The output must be a .pt2 file in a folder that exists, not {out}.")
    if not is_ours(path):
        raise InputError(f"{path} is not a checkpoint of fastcore-at, so its images' shape is unknown.")
    loaded = open_checkpoint(path, model)
    assert loaded.card is not None
    shape = tuple(loaded.card.shape)
    if math.prod(shape) > _MOST_VALUES:
        raise InputError(f"{path} claims images of shape {shape}. The limit is {_MOST_VALUES:,} values.")
    archive = _archive(loaded.whole().cpu(), shape)
    with replacing(out) as partial:
        partial.write_bytes(archive)
    return shape


def _archive(model: nn.Module, shape: tuple[int, ...]) -> bytes:
    def images(count: int) -> torch.Tensor:
        return torch.rand(count, *shape, generator=torch.Generator().manual_seed(count))

    any_batch, stream = ({0: torch.export.Dim.DYNAMIC},), io.BytesIO()
    try:
        program = torch.export.export(model, (images(_TRACED_BATCH),), dynamic_shapes=any_batch)
        for node in program.graph.nodes:
            # These hold the paths and source lines of the machine that exported.
            node.meta.pop("stack_trace", None)
        torch.export.save(program, stream)
        restored = torch.export.load(io.BytesIO(stream.getvalue())).module()
        with torch.no_grad():
            for batch in map(images, _CHECKED_BATCHES):
                torch.testing.assert_close(restored(batch), model(batch), rtol=1e-3, atol=1e-4)
    except Exception as error:  # torch.export's errors share no narrower base.
        if isinstance(error, OSError) or is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"torch.export cannot capture this model for every batch size: {reason}") from error
    return stream.getvalue()
