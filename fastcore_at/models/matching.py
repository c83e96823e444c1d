"""Matches a state dict with a model, whatever wrapped the model that saved it."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from fastcore_at.errors import InputError
from fastcore_at.models.names import BUILT_IN, is_factory
from fastcore_at.models.zoo import build_model

State = Mapping[str, Tensor]

_WRAPPERS = re.compile(r"^((module|model|_orig_mod)\.)+")
# Several published wide ResNets carry this copy of their first group, and never run it.
_NEVER_RUN = "sub_block1."
_IMAGENET_MODELS = ("torchvision:resnet18", "torchvision:resnet50")
_SPARE_WEIGHTS = 30_000_000


class TooLargeError(InputError):
    """The named model has far more weights than the state."""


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
        *(
            f"{key} holds {given[key].dtype}, not real numbers"
            for key, tensor in own.items()
            if key in given and tensor.is_floating_point() and not given[key].is_floating_point()
        ),
    ]


class _Uninitialised(TorchFunctionMode):
    """Skips the random fills of our own models, which take longer than reading the weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_fill = getattr(func, "__name__", "") in ("kaiming_uniform_", "uniform_", "normal_")
        return None if is_fill else func(*args, **(kwargs or {}))


def _build_within(most: int, name: str, classes: int, channels: int) -> nn.Module:
    """A small file must not make us fill the memory with a model that it only names."""
    weights = 0

    def check(size: int) -> None:
        if size > most:
            raise TooLargeError(f"{name} for {classes} classes has far more weights than the file.")

    def count(module: nn.Module, key: str, weight: Tensor | None) -> None:
        nonlocal weights
        check(weights := weights + (0 if weight is None else weight.numel()))

    check(classes * channels)
    with contextlib.ExitStack() as stack:
        # Initialising weights that are about to be replaced must not move the caller's generator.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if not is_factory(name):
            stack.enter_context(register_module_parameter_registration_hook(count))
        if ":" not in name:
            stack.enter_context(_Uninitialised())
        return build_model(name, classes, channels)


def build_for(state: State, name: str, classes: int = 10, channels: int = 3) -> nn.Module:
    """The named model, to be filled. It has the state's class and channel counts where they differ."""
    most = 2 * sum(tensor.numel() for tensor in state.values()) + _SPARE_WEIGHTS
    model, sizes = _build_within(most, name, classes, channels), [classes, channels]
    given = renamed(state, model)
    for key, own in model.state_dict().items():
        shape = given.get(key, own).shape
        if own.ndim == len(shape) > 1 and own.shape != shape and 0 not in shape:
            if own.shape == (classes, *shape[1:]):
                sizes[0] = shape[0]
            elif own.ndim == 4 and own.shape == (shape[0], channels, *shape[2:]):
                sizes[1] = shape[1]
    return model if sizes == [classes, channels] else _build_within(most, name, *sizes)


def fitting_models(state: State) -> list[str]:
    """The known models that have exactly these tensors."""
    shapes = {_bare(key): tensor.shape for key, tensor in state.items()}
    names = list(BUILT_IN)
    if blocks := sum(bool(re.fullmatch(r"block1\.layer\.\d+\.conv1\.weight", key)) for key in shapes):
        names = [f"wrn-{6 * blocks + 4}-{max(shapes.get('bn1.weight', torch.Size()).numel() // 64, 1)}"]
    elif "fc.weight" in shapes:
        names = list(_IMAGENET_MODELS) if shapes.get("conv1.weight", ())[1:2] == (3,) else []

    def fits(name: str) -> bool:
        with contextlib.suppress(InputError):
            return not misfits(state, build_for(state, name))
        return False

    return list(filter(fits, names))
