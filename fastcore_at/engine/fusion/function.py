"""Puts a region, and the change of layout at its edge, into autograd's graph."""

from typing import Any

import torch
from torch import Tensor

from fastcore_at.engine.fusion.backward import Backward
from fastcore_at.engine.fusion.forward import Forward, Pass
from fastcore_at.engine.fusion.recompute import differentiable_backward
from fastcore_at.engine.fusion.regions import Pool
from fastcore_at.kernels.network.images import pack_images
from fastcore_at.kernels.network.library import channels_first, channels_last
from fastcore_at.kernels.network.tiles import OCTET
from fastcore_at.kernels.proof import without_autocast


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *batches: Tensor) -> Tensor:
        ctx.channels = batches[0].shape[1]
        ctx.forms = [
            (b.dtype, torch.contiguous_format if b.is_contiguous() else torch.channels_last) for b in batches
        ]
        return pack_images(list(batches), -(-ctx.channels // OCTET) * OCTET, dtype).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parts = channels_first(gradient[..., : ctx.channels]).chunk(len(ctx.forms))
        return None, *(
            part.to(dtype, memory_format=layout, copy=True) if needed else None
            for part, (dtype, layout), needed in zip(parts, ctx.forms, ctx.needs_input_grad[1:], strict=True)
        )


def packed(batches: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Equal (N, C, H, W) batches as one tensor in the kernels' layout. It is never a leaf."""
    first = channels_last(batches[0])
    if len(batches) == 1 and first.is_contiguous() and first.dtype == dtype and first.shape[-1] % OCTET == 0:
        return first
    return _Pack.apply(dtype, *batches)


class _Region(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Pass, differentiated: set[str], token: Tensor, *inputs: Tensor) -> Any:
        forward = Forward(run, list(inputs), differentiated)
        with without_autocast():
            outputs = forward.outputs()
        ctx.run, ctx.keys, ctx.forms = run, list(forward.tape), [(out.shape, out.dtype) for out in outputs]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token, *forward.tape.values(), *(() if run.once else inputs))
        # Autograd forbids changing a view in place if a Function made it, and a result may be a view.
        results = [output.detach() for output in outputs]
        names = run.plan.outputs
        ctx.mark_non_differentiable(
            *(r for r, name in zip(results, names, strict=True) if name not in differentiated)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        run = ctx.run
        # needs_input_grad is fixed at the forward pass. This call may want less, as an attack does.
        weights, *needed = (
            node is not None and torch._C._will_engine_execute_node(node) for node, _ in ctx.next_functions
        )
        wanted = {name for name, is_needed in zip(run.plan.inputs, needed, strict=True) if is_needed}
        token, *saved = ctx.saved_tensors
        features = {
            s.output for s in run.plan.stages.values() if isinstance(s, Pool) and s.linear is not None
        }
        gradients = {
            name: token.new_zeros(shape, dtype=dtype) if gradient is None else gradient
            for name, gradient, (shape, dtype) in zip(run.plan.outputs, given, ctx.forms, strict=True)
            if gradient is not None or name not in features
        }
        with without_autocast():
            if torch.is_grad_enabled():
                results = differentiable_backward(run, saved[len(ctx.keys) :], gradients, wanted, weights)
            else:
                backward = Backward(run, dict(zip(ctx.keys, saved, strict=False)), wanted, weights)
                # Unless the graph is retained, each activation is then freed as soon as it has been used.
                del saved
                ctx.maybe_clear_saved_tensors()
                results = backward.input_gradients(gradients)
        return None, None, torch.empty_like(token) if weights else None, *results


def run_region(run: Pass, token: Tensor | None, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """`inputs` come from `packed`, and `token` from `Weights.token` if the pass has deposits."""
    needed = {name for name, x in zip(run.plan.inputs, inputs, strict=True) if x.requires_grad}
    differentiated = run.differentiated(needed, weights=True) if torch.is_grad_enabled() else set()
    return _Region.apply(run, differentiated, inputs[0].new_empty(0) if token is None else token, *inputs)
