"""Matches a state dict with a model, whatever wrapped the model that saved it."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastcore_at.models.names import BUILT_IN
from fastcore_at.models.zoo import build_model

State = Mapping[str, Tensor]

_WRAPPERS = re.compile(r"^((module|model|_orig_mod)\.)+")
# Several published wide ResNets carry this copy of their first group, and never run it.
_NEVER_RUN = "sub_block1."
_IMAGENET_MODELS = ("torchvision:resnet18", "torchvision:resnet50")


def _bare(key: str) -> str:
    return _WRAPPERS.sub("", key)


def renamed(state: State, model: nn.Module) -> dict[str, Tensor]:
    """`state` under the model's own keys. What the model lacks keeps its name."""
    own = model.state_dict()
    by_bare_name = {_bare(key): key for key in own}
    # Old versions of PyTorch kept no such counter, and eval mode never reads it.
    counters = {key: tensor for key, tensor in own.items() if key.endswith("num_batches_tracked")}
    found: dict[str, Tensor] = {}
    for key, tensor in state.items():
        name = key if key in own else by_bare_name.get(_bare(key), key)
        if name in own or not _bare(key).startswith(_NEVER_RUN):
            # Two tensors that claim one place must both stay, so that one shows as a misfit.
            found[key if name in state or name in found else name] = tensor
    return counters | found


def misfits(state: State, model: nn.Module) -> list[str]:
    own, given = model.state_dict(), renamed(state, model)
    return [
        *(f"{key} is missing" for key in own if key not in given),
        *(f"{key} is not in the model" for key in given if key not in own),
        *(
            f"{key} has shape {tuple(given[key].shape)}, not {tuple(tensor.shape)}"
            for key, tensor in own.items()
            if key in given and given[key].shape != tensor.shape
        ),
    ]


def build_for(state: State, name: str, classes: int = 10, channels: int = 3) -> nn.Module:
    """The named model, with the state's own class and channel counts where they differ from these."""
    # Initialising weights that are about to be replaced must not move the caller's generator.
    with torch.random.fork_rng(devices=[]):
        model, sizes = build_model(name, classes, channels), [classes, channels]
        given = renamed(state, model)
        for key, own in model.state_dict().items():
            shape = given.get(key, own).shape
            if own.ndim == len(shape) > 1 and own.shape != shape:
                if own.shape[0] == classes:
                    sizes[0] = shape[0]
                elif own.ndim == 4 and own.shape[1] == channels:
                    sizes[1] = shape[1]
        return model if sizes == [classes, channels] else build_model(name, *sizes)


def fitting_models(state: State) -> list[str]:
    """The known models that have exactly these tensors."""
    shapes = {_bare(key): tensor.shape for key, tensor in state.items()}
    names = list(BUILT_IN)
    if blocks := sum(bool(re.fullmatch(r"block1\.layer\.\d+\.conv1\.weight", key)) for key in shapes):
        names = [f"wrn-{6 * blocks + 4}-{max(shapes.get('bn1.weight', torch.Size()).numel() // 64, 1)}"]
    elif "fc.weight" in shapes:
        names = list(_IMAGENET_MODELS) if shapes.get("conv1.weight", ())[1:2] == (3,) else []
    with torch.device("meta"):
        return [name for name in names if not misfits(state, build_for(state, name))]
