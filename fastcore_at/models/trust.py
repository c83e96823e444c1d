"""Which of the user's own models a checkpoint may import."""

import contextlib
import hashlib
from pathlib import Path

from fastcore_at import plugins
from fastcore_at.errors import InputError
from fastcore_at.models.checkpoint import OWN_MODULE, Card
from fastcore_at.models.names import is_factory


def _marks(name: str, source: Path) -> list[Path]:
    """One exists if this user has trained with the file as it is now. Nothing in a run's folder can prove
    that: whoever wrote the folder could put a file beside it, and the file's hash into it.
    """
    # Imported late: a built-in model loads without the kernels.
    from fastcore_at.kernels.network.choices import cache_folder

    status, digest = source.stat(), plugins.digest(source)
    # The second follows the very file when its folder moves. No copy has it.
    places = str(source.resolve()), (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    keys = (hashlib.sha256(ascii([name, place, digest]).encode()).hexdigest() for place in places)
    return [cache_folder().with_name("trained") / key for key in keys]


def trust(name: str) -> str:
    """Let checkpoints import the model that the user has named. Returns the card's `model_digest`."""
    if not is_factory(name) or (source := plugins.local_source(name)) is None:
        return ""
    # Without the mark, the user only has to name the model again.
    with contextlib.suppress(OSError):
        for mark in _marks(name, source):
            mark.mkdir(parents=True, exist_ok=True)
    return plugins.digest(source)


def trusted_name(path: Path, card: Card) -> str:
    """A checkpoint is data: it may only name code that is yours, and unchanged since it trained."""
    if card.model == OWN_MODULE:
        raise InputError(
            f"{path} was trained from your own module. Pass model=MODULE or --model MODULE:FACTORY."
        )
    if is_factory(card.model):
        source = plugins.local_source(card.model)
        if source is None:
            problem = "is not in the working folder"
        elif plugins.digest(source) != card.model_digest:
            problem = "has changed since training"
        elif not any(mark.exists() for mark in _marks(card.model, source)):
            problem = "was copied here, or trained with by someone else"
        else:
            return card.model
        raise InputError(
            f"{path} needs the model {card.model}, whose file {problem}. "
            f"If you trust that code, pass --model {card.model}, or model= in Python."
        )
    return card.model
