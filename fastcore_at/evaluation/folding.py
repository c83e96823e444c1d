"""Folds eval-mode batch-norm into the convolutions, for the CPU, which has no fused kernels."""

import copy

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fastcore_at.engine.fusion.patterns import module_of
from fastcore_at.engine.fusion.snapshot import is_intercepted
from fastcore_at.engine.fusion.tracing import Trace, UntraceableError, trace
from fastcore_at.kernels.proof import without_autocast


class _WideHead(nn.Module):
    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, features: Tensor) -> Tensor:
        with without_autocast():
            return self.linear(features.float())


class FoldedModel:
    """The graph of a model with its own, folded convolutions. All other layers are the model's.

    With a `head`, all layers before that Linear run in bf16.
    """

    def __init__(
        self,
        traced: Trace,
        pairs: list[tuple[fx.Node, fx.Node]],
        layout: torch.memory_format,
        head: fx.Node | None,
    ) -> None:
        self._layers, self.is_narrow = [], head is not None
        if head is not None:
            traced.root.add_module("wide_head", _WideHead(module_of(head, traced)))
            head.target = "wide_head"
        for number, (source, node) in enumerate(pairs):
            conv, norm = module_of(source, traced), module_of(node, traced)
            folded = copy.deepcopy(conv)
            folded.bias = nn.Parameter(conv.weight.new_empty(conv.out_channels))
            folded.requires_grad_(False).to(torch.bfloat16 if self.is_narrow else None, memory_format=layout)
            self._layers.append((folded, conv, norm))
            source.target = f"folded{number}"
            traced.root.add_module(source.target, folded)
            node.replace_all_uses_with(source)
            traced.graph.erase_node(node)
        self._module = fx.GraphModule(traced.root, traced.graph)

    def __call__(self, images: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=self.is_narrow, cache_enabled=False):
            return self._module(images)

    def refold(self) -> None:
        """Take up the model's weights as they are now."""
        for folded, conv, norm in self._layers:
            statistics = norm.running_mean, norm.running_var, norm.eps
            weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias)
            folded.weight.data.copy_(weight)
            folded.bias.data.copy_(bias)


def fold(model: nn.Module, layout: torch.memory_format, narrow: bool = False) -> FoldedModel | None:
    """None if the model, which is in eval mode, cannot be traced or has nothing to fold.

    To be `narrow` it must also end in a Linear, since 16-bit logits are too coarse to climb.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return None
    try:
        with torch.enable_grad():
            traced = trace(model)
    except UntraceableError:
        return None
    nodes = list(traced.graph.nodes)
    pairs = [(node.all_input_nodes[0], node) for node in nodes if _is_foldable(node, traced)]
    # The graph holds only the first half of such a layer, which cannot be called alone.
    halves = {node for node in nodes if node.meta.get("norm_only")}
    heads = [n for n in traced.graph.output_node().all_input_nodes if type(module_of(n, traced)) is nn.Linear]
    if not pairs or not halves <= {node for _, node in pairs} or (narrow and not heads):
        return None
    return FoldedModel(traced, pairs, layout, heads[0] if narrow else None)


def _is_foldable(node: fx.Node, traced: Trace) -> bool:
    norm = module_of(node, traced)
    if not (type(norm) is nn.BatchNorm2d or node.meta.get("norm_only")) or len(node.all_input_nodes) != 1:
        return False
    conv = module_of(source := node.all_input_nodes[0], traced)
    return (
        type(conv) is nn.Conv2d
        and len(source.users) == 1
        and not (norm.training or norm.running_mean is None or is_intercepted(conv) or is_intercepted(norm))
    )
