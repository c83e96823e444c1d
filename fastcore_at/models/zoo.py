"""Builds a model from its name."""

from collections.abc import Callable
from functools import partial

from torch import nn

from fastcore_at.errors import InputError
from fastcore_at.models.names import check_model_name, is_factory, wide_sizes
from fastcore_at.models.preact import PreActResNet18, RawShortcutBlock, WideResNet
from fastcore_at.models.resnet import resnet8, resnet18, resnet50
from fastcore_at.plugins import import_named

_BUILDERS: dict[str, Callable[[int, int], nn.Module]] = {
    "resnet8": resnet8,
    "resnet18": resnet18,
    "resnet50": resnet50,
    "resnet8-silu": partial(resnet8, silu=True),
    "resnet18-silu": partial(resnet18, silu=True),
    "preactresnet18": PreActResNet18,
    "preactresnet18-las": partial(PreActResNet18, final_norm=False),
    "preactresnet18-las-tiny": partial(PreActResNet18, final_norm=False, grid=2),
    "preactresnet18-robustbench": partial(PreActResNet18, block=RawShortcutBlock, final_norm=False),
}


def build_model(name: str, num_classes: int, channels: int = 3) -> nn.Module:
    """A freshly initialised model."""
    check_model_name(name)
    if name in _BUILDERS:
        return _BUILDERS[name](num_classes, channels)
    if sizes := wide_sizes(name):
        return WideResNet(*sizes, num_classes, channels)
    if is_factory(name):
        return _from_factory(name, num_classes)
    library, _, own_name = name.partition(":")
    return (_from_timm if library == "timm" else _from_torchvision)(own_name, num_classes, channels)


def _from_torchvision(name: str, num_classes: int, channels: int) -> nn.Module:
    from torchvision import models

    if name not in models.list_models(models):
        raise InputError(f"torchvision has no classifier named {name!r}.")
    if channels != 3:
        raise InputError(f"torchvision's models take 3 channels, and the images have {channels}.")
    # Auxiliary heads would make the model return more than logits.
    single_head = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    return models.get_model(name, num_classes=num_classes, **single_head)


def _from_timm(name: str, num_classes: int, channels: int) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise InputError("timm:NAME needs timm. Install it with: pip install timm") from None
    if not timm.is_model(name) or ("." in name and name not in timm.list_models(include_tags=True)):
        raise InputError(f"timm has no model named {name!r}.")
    return timm.create_model(name, num_classes=num_classes, in_chans=channels)


def _from_factory(name: str, num_classes: int) -> nn.Module:
    factory = import_named(name)
    try:
        model = factory(num_classes=num_classes)
    except TypeError as error:
        raise InputError(f"{name}(num_classes={num_classes}) failed: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return an nn.Module, but returned {type(model).__name__}.")
    return model
