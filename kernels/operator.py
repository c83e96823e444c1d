"""Binds a Triton body, its PyTorch reference and a fake into one torch.library operator."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from fastcore_at.kernels.fallback import FastPathError, abandon
from fastcore_at.kernels.launch import INTERPRETING, tensors_in
from fastcore_at.kernels.proof import prove, without_autocast

P = ParamSpec("P")
R = TypeVar("R")

NAMESPACE = "fastcore_at"
OPERATORS: dict[str, "Operator[..., Any]"] = {}

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Whether tensors on `device` get the Triton bodies."""
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return INTERPRETING and device.type == "cpu"


class Operator(Generic[P, R]):
    """`torch.ops.fastcore_at.NAME`. Its schema is the signature of `reference`, which has no defaults.

    All three functions must give results of the same shapes, types and strides. The reference serves the CPU,
    float64, arguments that `accepts` turns down, and any shape on which the Triton body fails its proof.
    `exercised` replaces arguments whose first values, such as a rate of 0, would let a wrong body pass.
    `host` picks a compiled body for arguments on the CPU, or None; it has the same proof to pass.
    The other keywords are those of `prove`.
    """

    def __init__(
        self,
        name: str,
        *,
        reference: Callable[P, R],
        triton: Callable[P, R],
        fake: Callable[..., R],
        mutates: Sequence[str] = (),
        accepts: Callable[..., bool] = lambda *args: True,
        exercised: Callable[..., Sequence[Any]] = lambda *args: args,
        host: Callable[..., Callable[..., R] | None] = lambda *args: None,
        **judging: Any,
    ) -> None:
        self.name, self._accepts = name, accepts
        self.reference: Callable[..., R] = reference
        self.triton: Callable[..., R] = triton
        parameters = list(inspect.signature(reference).parameters)
        self.mutated = [parameters.index(parameter) for parameter in mutates]
        self._exercised, self._host, self._judging = exercised, host, judging
        # A generator's stream changes at each draw, and kernels are not specialised on it.
        self._keyed = [place for place, parameter in enumerate(parameters) if parameter != "stream"]
        self._trusted: dict[Hashable, bool] = {}
        schema = torch.library.infer_schema(reference, mutates_args=mutates, op_name=name)
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        self.overload = getattr(getattr(torch.ops, NAMESPACE), name).default
        torch.library.register_fake(self.overload, fake, lib=_library)
        OPERATORS[name] = self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.overload(*args, **kwargs)

    def set_gradient(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        torch.library.register_autograd(self.overload, backward, setup_context=setup_context, lib=_library)

    def accepts(self, *args: Any) -> bool:
        """Whether the Triton body handles these arguments."""
        wide = any(tensor.dtype == torch.float64 for tensor in tensors_in(args))
        return not wide and self._accepts(*args)

    def prove(self, body: Callable[..., R], args: Sequence[Any]) -> None:
        """Raise FastPathError unless `body` can stand in for the reference on `args`."""
        with without_autocast():
            prove(body, self.reference, args, self.mutated, **self._judging)

    def _run(self, *args: Any) -> R:
        device = (args[0][0] if isinstance(args[0], list) else args[0]).device
        fast = self.triton if runs_triton(device) else self._host(*args) if device.type == "cpu" else None
        with torch.set_grad_enabled(False):
            if fast is None:
                return self.reference(*args)
            try:
                body = fast if self._is_trusted(fast, device, args) else self.reference
            except torch.OutOfMemoryError:
                pass  # Leaving this block frees what the proof held.
            else:
                return body(*args)
            # A proof holds several wide copies. If the reference does not fit either, that is the real error.
            result = self.reference(*args)
            self._trusted[self._key(args)] = False
            abandon(f"the kernel {self.name} on large tensors", MemoryError("its proof ran out of memory."))
            return result

    def _key(self, args: Sequence[Any]) -> Hashable:
        """Calls with the same key share one proof."""
        return tuple(describe(args[place]) for place in self._keyed)

    def _check(self, fast: Callable[..., R], args: Sequence[Any]) -> None:
        self.prove(fast, self._exercised(*args))

    def _is_trusted(self, fast: Callable[..., R], device: torch.device, args: tuple[Any, ...]) -> bool:
        key = self._key(args)
        if key not in self._trusted:
            # The proof reads results back, which a capture forbids.
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                if self.accepts(*args):
                    cause = FastPathError("it first met this shape inside a capture. Call it once before.")
                    abandon(f"the Triton kernel {self.name}", cause)
                return False
            self._trusted[key] = self.accepts(*args) and self._passes_proof(fast, args)
        return self._trusted[key]

    def _passes_proof(self, fast: Callable[..., R], args: tuple[Any, ...]) -> bool:
        try:
            self._check(fast, args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            abandon(f"the {'Triton' if fast is self.triton else 'CPU'} kernel {self.name}", error)
            return False
        return True


def describe(arg: Any) -> Any:
    """What of an argument can change the compiled kernel or its indexing."""
    if isinstance(arg, Tensor):
        return arg.shape, arg.stride(), arg.dtype, arg.data_ptr() % 16, arg.device
    if isinstance(arg, list):
        return tuple(map(describe, arg))
    return None if isinstance(arg, float) else arg
