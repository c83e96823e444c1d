"""Cuts a traced model into regions of fusable nodes, and groups each region's nodes into units."""

from dataclasses import dataclass

from torch import fx, nn

from fastcore_at.engine.fusion.patterns import Pattern, is_identity, module_of, recognise
from fastcore_at.engine.fusion.tracing import Trace

_HEAD = ("pool", "flatten", "linear")


@dataclass(frozen=True)
class Term:
    """norm(conv(source)), where either may be missing."""

    source: str
    conv: nn.Conv2d | None = None
    norm: nn.BatchNorm2d | None = None


@dataclass(frozen=True)
class Unit:
    """activation(sum of one or two terms)."""

    output: str
    terms: tuple[Term, ...]
    activation: str = ""


@dataclass(frozen=True)
class Pool:
    """A global average, and perhaps the Linear that reads it, whose result is named `logits`."""

    output: str
    source: str
    linear: nn.Linear | None = None
    logits: str = ""


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes that follow one another in the graph, so that fusing them reorders nothing around them."""

    patterns: dict[fx.Node, Pattern]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    units: list[Unit | Pool]

    def layers(self) -> list[nn.Module]:
        layers: list[nn.Module | None] = []
        for unit in self.units:
            layers += (
                [unit.linear] if isinstance(unit, Pool) else [m for t in unit.terms for m in (t.conv, t.norm)]
            )
        return [layer for layer in layers if layer is not None]


def partition(traced: Trace) -> tuple[list[Region | fx.Node], dict[fx.Node, str]]:
    """The model as regions and other nodes, in order, and why each other node is in no region."""
    for node in list(traced.graph.nodes):
        if is_identity(node, traced):
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    runs: list[dict[fx.Node, Pattern] | fx.Node] = []
    reasons: dict[fx.Node, str] = {}
    run: dict[fx.Node, Pattern] = {}
    images: set[fx.Node] = set()
    for node in traced.graph.nodes:
        found = recognise(node, traced)
        if isinstance(found, Pattern) and found.kind in ("flatten", "linear"):
            found = found if _extends_pool(node, found, run) else "it does not read a fused global average"
        elif isinstance(found, Pattern):
            if any(source in run and source not in images for source in node.all_input_nodes):
                run = {}
            found = found if _continues(node, found, run, images) else "it does not follow a fused layer"
        if isinstance(found, str):
            reasons[node], run = found, {}
            runs.append(node)
            continue
        if found.in_place:
            _read_result_from(node)
        if not run:
            runs.append(run)
        run[node] = found
        if found.kind not in _HEAD:
            images.add(node)
    return [_region(item, traced) if isinstance(item, dict) else item for item in runs], reasons


def _extends_pool(node: fx.Node, pattern: Pattern, run: dict[fx.Node, Pattern]) -> bool:
    source = node.all_input_nodes[0]
    if source not in run or run[source].kind not in ("pool", "flatten"):
        return False
    if pattern.kind == "flatten":
        return len(source.users) == 1
    return not run[source].keeps_axes and not any(user in run for user in source.users)


def _continues(node: fx.Node, pattern: Pattern, run: dict[fx.Node, Pattern], images: set[fx.Node]) -> bool:
    """`images` are the results of fused layers so far, heads apart."""
    if pattern.kind in ("conv", "norm"):
        return True
    if not pattern.in_place:
        return not images.isdisjoint(node.all_input_nodes)
    # A value that has another name, such as a view, must really be changed.
    changed = node.all_input_nodes[0]
    return changed in run or (changed in images and len(changed.users) == 1)


def _read_result_from(node: fx.Node) -> None:
    """Later readers of what `node` changes in place read `node` instead."""
    changed = node.all_input_nodes[0]
    for user in list(changed.users):
        if user > node:
            user.replace_input_with(changed, node)


def _region(run: dict[fx.Node, Pattern], traced: Trace) -> Region:
    absorbed: set[fx.Node] = set()

    def take(node: fx.Node, root: fx.Node, *kinds: str) -> bool:
        """Absorb `node` into the unit that ends at `root`, if nothing else needs its value."""
        fits = node in run and run[node].kind in kinds and (node is root or len(node.users) == 1)
        if fits:
            absorbed.add(node)
        return fits

    def term(node: fx.Node, root: fx.Node) -> Term:
        layers = {}
        for kind in ("norm", "conv"):
            if take(node, root, kind):
                layers[kind], node = module_of(node, traced), node.all_input_nodes[0]
        return Term(node.name, **layers)

    def pool(root: fx.Node) -> Pool:
        is_linear = take(root, root, "linear")
        node = features = root.all_input_nodes[0] if is_linear else root
        while node in run and run[node].kind in _HEAD:
            absorbed.add(node)
            node = node.all_input_nodes[0]
        return Pool(features.name, node.name, *((module_of(root, traced), root.name) if is_linear else ()))

    def unit(root: fx.Node) -> Unit | Pool:
        if run[root].kind in _HEAD:
            return pool(root)
        node, activation = root, ""
        if take(root, root, "relu", "silu"):
            node, activation = root.all_input_nodes[0], run[root].kind
        operands = node.all_input_nodes if take(node, root, "add") else [node]
        return Unit(root.name, tuple(term(operand, root) for operand in operands), activation)

    units = [unit(node) for node in reversed(run) if node not in absorbed][::-1]
    inputs = [operand for node in run for operand in node.all_input_nodes if operand not in run]
    # A value that nothing reads is an output too, so that every unit has a gradient.
    features = {unit.output for unit in units if isinstance(unit, Pool)}
    outputs = [
        n for n in run if not n.users or n.name in features or any(user not in run for user in n.users)
    ]
    return Region(run, list(dict.fromkeys(inputs)), outputs, units)
