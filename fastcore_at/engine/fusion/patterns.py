"""Recognises the nodes of a traced model: which can be fused, and which treat each sample apart."""

import operator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx, nn
from torch.nn import functional as F

from fastcore_at.engine.fusion.snapshot import is_intercepted
from fastcore_at.engine.fusion.tracing import Trace
from fastcore_at.kernels.network.tiles import OCTET

Kind = Literal["conv", "norm", "add", "relu", "silu", "pool", "flatten", "linear"]

# By a node's target, or its module's type. The flag says that it always works in place.
_ACTIVATIONS: dict[Any, tuple[Kind, bool]] = {
    **dict.fromkeys((nn.ReLU, F.relu, torch.relu, "relu"), ("relu", False)),
    **dict.fromkeys((torch.relu_, "relu_"), ("relu", True)),
    **dict.fromkeys((nn.SiLU, F.silu), ("silu", False)),
}
_ADDS = {operator.add: False, torch.add: False, "add": False, operator.iadd: True, "add_": True}
_DROPOUTS = (nn.Dropout, nn.Dropout2d)
_SAMPLEWISE = {
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d),
    *(nn.Linear, nn.ReLU6, nn.Hardswish, nn.GELU, nn.LeakyReLU, "clone", *_ACTIVATIONS),
}
_RESHAPES = {nn.Flatten, torch.flatten, "flatten", "view", "reshape", "size", getattr, operator.getitem}


@dataclass(frozen=True)
class Pattern:
    kind: Kind
    in_place: bool = False
    keeps_axes: bool = False
    """Of a pool: its result is (N, C, 1, 1), not (N, C)."""


def module_of(node: fx.Node, traced: Trace) -> Any:
    return traced.root.get_submodule(str(node.target)) if node.op == "call_module" else None


def _callee(node: fx.Node, traced: Trace) -> Any:
    """What the tables above are keyed on. None for a module that must really be called."""
    if node.op != "call_module":
        return node.target if node.op in ("call_function", "call_method") else None
    module = module_of(node, traced)
    if is_intercepted(module):
        return None
    return nn.BatchNorm2d if node.meta.get("norm_only") else type(module)


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def is_identity(node: fx.Node, traced: Trace) -> bool:
    callee, module = _callee(node, traced), module_of(node, traced)
    if not (node.args and isinstance(node.args[0], fx.Node)):
        return False
    if callee in _DROPOUTS:
        return bool(not module.training or module.p == 0)
    if callee in (F.dropout, F.dropout2d):
        return _argument(node, 2, "training", True) is False or _argument(node, 1, "p") == 0
    return callee is nn.Identity


def is_reshape(node: fx.Node, traced: Trace) -> bool:
    return _callee(node, traced) in _RESHAPES


def _flattens_samples(node: fx.Node, module: Any) -> bool:
    if module is not None:
        return (module.start_dim, module.end_dim) == (1, -1)
    return (_argument(node, 1, "start_dim"), _argument(node, 2, "end_dim", -1)) == (1, -1)


def is_samplewise(node: fx.Node, traced: Trace) -> bool:
    """Whether the node gives each sample the same result when batches are joined."""
    callee = _callee(node, traced)
    if callee in (nn.Flatten, torch.flatten, "flatten"):
        return _flattens_samples(node, module_of(node, traced))
    if callee == "size":
        return node.args[1:] == (0,) and all(user.target in ("view", "reshape") for user in node.users)
    if callee in ("view", "reshape"):
        return node.args[2:] == (-1,) and getattr(node.args[1], "target", None) == "size"
    return callee in _SAMPLEWISE


def recognise(node: fx.Node, traced: Trace) -> Pattern | str:
    """The node's pattern, or why it has none."""
    callee, module = _callee(node, traced), module_of(node, traced)
    if module is not None and is_intercepted(module):
        return "it has hooks, or its forward has been replaced"
    if type(module) in traced.opaque:
        return f"torch.fx cannot trace it: {traced.opaque[type(module)]}"
    if callee in _ADDS:
        plain = len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs
        return Pattern("add", _ADDS[callee]) if plain else "it does not add two different tensors"
    if not node.args or node.all_input_nodes != [node.args[0]]:
        callee = None
    if callee is nn.Conv2d:
        return _unfit_conv(module) or Pattern("conv")
    if callee is nn.BatchNorm2d:
        return _unfit_norm(module, node) or Pattern("norm")
    if callee is nn.Linear:
        return Pattern("linear")
    if callee in (nn.Flatten, torch.flatten, "flatten") and _flattens_samples(node, module):
        return Pattern("flatten")
    if callee in _ACTIVATIONS:
        kind, in_place = _ACTIVATIONS[callee]
        return Pattern(kind, in_place or bool(module.inplace if module else _argument(node, 1, "inplace")))
    if callee in (nn.AdaptiveAvgPool2d, F.adaptive_avg_pool2d):
        size = module.output_size if module else _argument(node, 1, "output_size")
        if size in (1, (1, 1), [1, 1]):
            return Pattern("pool", keeps_axes=True)
    if callee in (torch.mean, "mean") and "dtype" not in node.kwargs:
        axes = _argument(node, 1, "dim")
        if isinstance(axes, tuple | list) and sorted(axis % 4 for axis in axes) == [2, 3]:
            return Pattern("pool", keeps_axes=bool(_argument(node, 2, "keepdim")))
    name = type(module).__name__ if module is not None else getattr(node.target, "__name__", node.target)
    return f"{name} has no fused kernel"


def _unfit_conv(conv: nn.Conv2d) -> str:
    outputs, depth = conv.weight.shape[:2]
    if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return "its padding is not a number of zeros"
    if outputs % OCTET or (conv.groups > 1 and depth * conv.groups % OCTET):
        return f"its channels are not a multiple of {OCTET}"
    return ""


def _unfit_norm(norm: nn.BatchNorm2d, node: fx.Node) -> str:
    if any(
        tensor is None for tensor in (norm.weight, norm.bias, norm.running_mean, norm.num_batches_tracked)
    ):
        return "it has no affine parameters or no running statistics"
    if norm.momentum is None or not norm.track_running_stats:
        return "its running statistics are not a moving average"
    if len(norm.weight) % OCTET:
        return f"its channels are not a multiple of {OCTET}"
    if len(node.graph.find_nodes(op="call_module", target=node.target)) > 1:
        return "it is called more than once in a pass"
    return ""
