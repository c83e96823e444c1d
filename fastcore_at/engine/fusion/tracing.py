"""Traces a model with torch.fx, and refuses where the graph would not mean what the model means."""

import builtins
import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastcore_at.engine.fusion.snapshot import Snapshot, is_intercepted
from fastcore_at.engine.host_random import watch_draws

Taps = Mapping[nn.Module, Callable[[Tensor], Tensor]]

_CONTAINERS = (list, dict, set)
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor")

# fx and `_no_type_tests` patch the whole process. Two threads' traces would undo those patches out of order.
_one_trace_at_a_time = threading.RLock()


class UntraceableError(Exception):
    """The model has no faithful graph. That is no fault of the model's: it runs as it is."""


class Root(nn.Module):
    """Holds the model, so that fx hangs its constants here, and fills in the model's default arguments."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(images)


@dataclass(frozen=True)
class Trace:
    root: Root
    graph: fx.Graph
    opaque: dict[type, str]
    """The kinds of module that are called whole because fx could not follow them, and why."""
    watches: bool
    watched_output: fx.Node | None
    """None if the trace did not see the watched module called."""


class _Proxy(fx.Proxy):
    """fx records `a += b` as `a + b`, which is wrong when `a` has another name."""

    def __getattr__(self, name: str) -> "_Attribute":
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(Tensor, name):
            raise UntraceableError(f"it assigns to a tensor's {name}")
        super().__setattr__(name, value)


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


def _recorder(function: Callable[..., Any]) -> Callable[..., fx.Proxy]:
    return lambda self, *others: self.tracer.create_proxy("call_function", function, (self, *others), {})


for _name in (*_IN_PLACE, "setitem"):
    setattr(_Proxy, f"__{_name}__", _recorder(getattr(operator, _name)))


class _NothingComputed(TorchDispatchMode):
    """What is computed while tracing would be a constant ever after, random numbers included."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise UntraceableError(f"it computes a tensor that does not depend on its input ({func})")


@contextlib.contextmanager
def _no_type_tests() -> Iterator[None]:
    """A proxy is neither a tensor nor a tuple, so a model that asks would silently take the wrong branch.

    Only the tracing thread has proxies, so every other gets the built-in's own answers.
    """
    original = builtins.isinstance

    def guarded(value: Any, kinds: Any) -> bool:
        if type(value) is _Proxy or type(value) is _Attribute:
            caller = sys._getframe(1)
            package = caller.f_globals.get("__name__", "").partition(".")[0]
            if caller.f_code.co_name == "is_tensor" or package not in ("torch", *sys.stdlib_module_names):
                raise UntraceableError("it tests the type of a traced value")
        return original(value, kinds)

    builtins.isinstance = guarded
    try:
        yield
    finally:
        builtins.isinstance = original


def _ambient_state() -> tuple[object, ...]:
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return (
        torch.is_grad_enabled(),
        *autocast,
        torch.autocast_increment_nesting(),
        torch.autocast_decrement_nesting(),
    )


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, opaque: dict[type, str], watched: nn.Module | None, taps: Taps) -> None:
        super().__init__()
        self._taps, self._thread = taps, threading.get_ident()
        self.tapped: set[nn.Module] = set()
        self._opaque, self._watched, self._ambient = opaque, watched, _ambient_state()
        self.culprit: nn.Module | None = None
        self.watched_output: fx.Node | None = None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _ambient_state() != self._ambient:
            raise UntraceableError("it switches autocast or gradients on or off")
        return super().create_node(*args, **kwargs)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        whole = type(m) in self._opaque or isinstance(m, torch.jit.ScriptModule) or is_intercepted(m)
        return whole or super().is_leaf_module(m, module_qualified_name)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # fx sends every thread's module calls here, such as a data loader's transforms.
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        try:
            if _is_timm_norm_and_activation(m) and not self.is_leaf_module(m, ""):
                norm = self.create_proxy("call_module", self.path_of_module(m), args, kwargs)
                norm.node.meta["norm_only"] = True
                result = m.get_submodule("act")(m.get_submodule("drop")(norm))
            else:
                result = super().call_module(m, forward, args, kwargs)
        except Exception:
            self.culprit = m if self.culprit is None else self.culprit
            raise
        if m in self._taps:
            result = self.create_proxy("call_function", self._taps[m], (result,), {})
            self.tapped.add(m)
        if m is self._watched:
            # A copy, since an in-place activation may follow.
            self.watched_output = result.clone().node
        return result


def _is_timm_norm_and_activation(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("timm.layers.norm_act", "BatchNormAct2d")


@contextlib.contextmanager
def _without_side_effects(model: nn.Module) -> Iterator[None]:
    """Undo what a forward does to the model, and refuse it: the graph would never do it again."""
    before = Snapshot(model)
    containers: list[Any] = [vars(module) for module in model.modules()]
    containers += [
        value for fields in containers for value in fields.values() if isinstance(value, _CONTAINERS)
    ]
    contents = [container.copy() for container in containers]
    try:
        yield
        if Snapshot(model) != before:
            raise UntraceableError("its forward changes its own attributes")
    finally:
        for container, content in zip(containers, contents, strict=True):
            if _identities(container) != _identities(content):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)


def _identities(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


def trace(model: nn.Module, watched: nn.Module | None = None, taps: Taps | None = None) -> Trace:
    if is_intercepted(model):
        raise UntraceableError("it has hooks, or its forward has been replaced")
    opaque: dict[type, str] = {}

    def attempt() -> tuple[Root, _Tracer, fx.Graph | Exception]:
        root, tracer = Root(model), _Tracer(opaque, watched, taps or {})
        try:
            with _one_trace_at_a_time, _without_side_effects(model), _NothingComputed(), _no_type_tests():
                return root, tracer, tracer.trace(root)
        except Exception as error:
            return root, tracer, error

    while True:
        (root, tracer, result), draws = watch_draws(attempt)
        if isinstance(result, fx.Graph):
            break
        reason = str(result).strip().partition("\n")[0] or type(result).__name__
        if tracer.culprit is None or tracer.culprit is model or type(tracer.culprit) in opaque:
            raise UntraceableError(reason) from result
        opaque[type(tracer.culprit)] = reason
    if draws:
        raise UntraceableError("its forward draws Python or NumPy random numbers")
    if taps and tracer.tapped != taps.keys():
        raise UntraceableError("a tapped module lies inside one that is called whole")
    return Trace(root, result, opaque, watched is not None, tracer.watched_output)
