"""A drop-in module that runs a plain one on fused kernels."""

from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from fastcore_at.engine.fusion.fuser import Fuser
from fastcore_at.engine.fusion.patterns import is_reshape
from fastcore_at.engine.fusion.regions import partition
from fastcore_at.engine.fusion.stages import Purpose
from fastcore_at.engine.fusion.tracing import UntraceableError, trace
from fastcore_at.engine.fusion.weights import Weights

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class Accelerated(nn.Module):
    """Shares the model's own tables of parameters, buffers and children, so the two cannot drift apart."""

    _fuser: Fuser

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        del self.training
        vars(self).update({name: vars(model)[name] for name in _SHARED}, _fuser=Fuser(model))

    def __getattr__(self, name: str) -> Any:
        if name == "_fuser" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._fuser.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """The model's forward reads the model's attributes, `training` among them."""
        if name in vars(self) or not hasattr(self._fuser.model, name) or hasattr(nn.Module, name):
            super().__setattr__(name, value)
        else:
            setattr(self._fuser.model, name, value)

    def train(self, mode: bool = True) -> Self:
        self._fuser.model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._fuser.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._fuser.model.load_state_dict(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            kind, dtype = "cuda" if args[0].is_cuda else "cpu", args[0].dtype
            if torch.is_autocast_enabled(kind) and dtype != torch.float64:
                dtype = torch.get_autocast_dtype(kind)
            elif dtype.itemsize < 4:
                return self._fuser.model(*args)
            if program := self._fuser.program(args[0], dtype):
                return program.run(args, Weights(dtype), Purpose(dtype))[0][0]
        return self._fuser.model(*args, **kwargs)


def accelerate(model: nn.Module) -> nn.Module:
    """`model` on fused kernels: the same parameters, buffers, state_dict keys and results.

    It follows train(), eval() and autocast. What cannot be fused runs as it is; `explain` says what that is.
    """
    return model if isinstance(model, Accelerated) else Accelerated(model)


def plain(model: nn.Module) -> nn.Module:
    """The module that `accelerate` was given."""
    return model._fuser.model if isinstance(model, Accelerated) else model


def explain(model: nn.Module) -> list[tuple[str, str]]:
    """Each layer or operation of `model` that is not fused in its present mode, and why."""
    model = plain(model)
    try:
        traced = trace(model)
    except UntraceableError as error:
        return [(type(model).__name__, f"torch.fx cannot trace it: {error}")]
    _, reasons = partition(traced)
    computing = (node for node in reasons if node.op.startswith("call") and not is_reshape(node, traced))
    return list(dict.fromkeys((_layer_name(node), reasons[node]) for node in computing))


def _layer_name(node: fx.Node) -> str:
    if node.op == "call_module":
        path = str(node.target)
    else:
        owner, _ = next(reversed(node.meta["nn_module_stack"].values()))
        path = f"{owner}.{getattr(node.target, '__name__', node.target)}()"
    return path.removeprefix("model.")
