"""Cuts a traced model into regions of fusable nodes, and groups each region's nodes into units."""

from dataclasses import dataclass

from torch import fx, nn

from fastcore_at.engine.fusion.patterns import Pattern, is_identity, module_of, recognise
from fastcore_at.engine.fusion.tracing import Trace


@dataclass(frozen=True)
class Term:
    """norm(conv(source)), where either may be missing."""

    source: str
    conv: nn.Conv2d | None = None
    norm: nn.BatchNorm2d | None = None


@dataclass(frozen=True)
class Unit:
    """activation(sum of one or two terms), or else the global average of one bare term."""

    output: str
    terms: tuple[Term, ...]
    activation: str = ""
    pools: bool = False


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes that follow one another in the graph, so that fusing them reorders nothing around them."""

    patterns: dict[fx.Node, Pattern]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    units: list[Unit]

    def layers(self) -> list[nn.Module]:
        terms = [term for unit in self.units for term in unit.terms]
        return [layer for term in terms for layer in (term.conv, term.norm) if layer is not None]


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
        if isinstance(found, Pattern) and any(
            run[n].kind == "pool" for n in node.all_input_nodes if n in run
        ):
            run = {}
        if isinstance(found, Pattern) and not _continues(node, found, run, images):
            found = "it does not follow a fused layer"
        if isinstance(found, str):
            reasons[node], run = found, {}
            runs.append(node)
            continue
        if found.in_place:
            _read_result_from(node)
        if not run:
            runs.append(run)
        run[node] = found
        if found.kind != "pool":
            images.add(node)
    return [_region(item, traced) if isinstance(item, dict) else item for item in runs], reasons


def _continues(node: fx.Node, pattern: Pattern, run: dict[fx.Node, Pattern], images: set[fx.Node]) -> bool:
    """`images` are the results of fused layers so far, pools apart."""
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

    def unit(root: fx.Node) -> Unit:
        if take(root, root, "pool"):
            return Unit(root.name, (Term(root.all_input_nodes[0].name),), pools=True)
        node, activation = root, ""
        if take(root, root, "relu", "silu"):
            node, activation = root.all_input_nodes[0], run[root].kind
        operands = node.all_input_nodes if take(node, root, "add") else [node]
        return Unit(root.name, tuple(term(operand, root) for operand in operands), activation)

    units = [unit(node) for node in reversed(run) if node not in absorbed][::-1]
    inputs = [operand for node in run for operand in node.all_input_nodes if operand not in run]
    # A value that nothing reads is an output too, so that every unit has a gradient.
    outputs = [node for node in run if not node.users or any(user not in run for user in node.users)]
    return Region(run, list(dict.fromkeys(inputs)), outputs, units)
