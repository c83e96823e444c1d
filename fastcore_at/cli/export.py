"""`fastcore-at export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from fastcore_at.cli.typos import check_options


def command(
    source: Annotated[Path, Argument(metavar="RUN|CHECKPOINT")],
    out: Annotated[Path, Argument(metavar="OUT.pt2")],
    checkpoint: Annotated[str, Option(help="best or last.")] = "best",
    model: Annotated[str | None, Option(help="[default: the model that the checkpoint names]")] = None,
) -> None:
    """Write a model that PyTorch alone can load.

    Its normalisation is inside.
    """
    check_options(locals())

    from fastcore_at.models.checkpoint import find_checkpoint, read_checkpoint
    from fastcore_at.models.export import export

    shape = export(source, out, checkpoint, model=model)
    echo(f"{out}: takes any number of {'x'.join(map(str, shape))} images in [0, 1], and returns logits.")
    if names := read_checkpoint(find_checkpoint(source, checkpoint), facts_only=True)[1].class_names:
        echo(f"Its classes, in order: {names}")
    echo(f"Load it with torch.export.load({str(out)!r}).module()")
