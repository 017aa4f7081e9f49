"""Pass: turns a large result that is summed over the items into additions at the places that it changes.

The cotangent of `state.r[j]` is an array of zeros with one row set. Written out for each of n items, those
would take time and memory of order n^2; here each becomes an `accumulate` of its one row.
"""

import collections
from typing import NamedTuple

from pallas_sim.kernels.compiler.arrays import REGISTERS
from pallas_sim.kernels.compiler.graph import Graph, Node, Var, is_zero, walk
from pallas_sim.kernels.compiler.scalar.ir import Buffer


class Hop(NamedTuple):
    """Operand `slot` of `node` is added somewhere into that node's result."""

    node: Node
    slot: int


Route = tuple[Hop, ...]  # from a term outwards to the sum

_RESHAPES = {"broadcast_in_dim", "reduce_sum", "reshape", "squeeze"}
# Operations that keep zeros and sums, with the operands for which they do.
ELEMENTWISE = {
    "convert_element_type": (0,),
    "div": (0,),
    "mul": (0, 1),
    "neg": (0,),
    "select_n": (1, 2),
    "sub": (0, 1),
}
_LARGE = 1024  # elements


def accumulate_into(graph: Graph, result: Var, buffer: Buffer) -> list[Node]:
    """Adds `accumulate` nodes whose total is `result`. The nodes that made it stay, for `prune` to remove.

    Returns the nodes at which a large scatter could not be followed, and is added whole.
    """
    spreader = _Spreader(graph, buffer)
    spreader.spread(graph, result, (), None)
    for inner, additions in spreader.additions.items():
        _insert_early(inner, additions)
    return spreader.dense


def _insert_early(graph: Graph, additions: list[Node]) -> None:
    """Each goes right after the last node that it needs, so that its terms need not wait on the stack."""
    place = {node: k for k, node in enumerate(graph.nodes)}
    place |= {node: max(place.get(var.node, -1) for var in node.ins) for node in additions}  # type: ignore[arg-type]
    graph.nodes = sorted(place, key=place.__getitem__)


class _Spreader:
    def __init__(self, root: Graph, buffer: Buffer) -> None:
        self.root, self.buffer = root, buffer
        graphs = [root, *(body for node in walk(root) for body in node.bodies)]
        self.owner = {node: graph for graph in graphs for node in graph.nodes}
        self.uses = collections.Counter(var for node in walk(root) for var in node.ins)
        self.place = {node: k for k, node in enumerate(walk(root))}
        self.scattered = _scattered(root)
        self.dense: list[Node] = []
        self.additions: dict[Graph, list[Node]] = collections.defaultdict(list)

    def _maker(self, graph: Graph, var: Var) -> Node | None:
        # A term with several uses is taken whole: following each would take exponential time.
        return var.node if var.node and self.owner.get(var.node) is graph and self.uses[var] <= 1 else None

    def _terms(self, node: Node) -> list[Var]:
        """The operands that are added to the result element for element."""
        if node.name == "add" and all(var.shape == node.outs[0].shape for var in node.ins):
            return node.ins
        return node.ins[:1] if node.name in ("scatter-add", "scatter-sub") else []

    def _hops(self, node: Node) -> list[Hop]:
        """The operands that are added to the result at other positions."""
        name, out = node.name, node.outs[0]
        if name in ("scatter-add", "scatter-sub"):
            return [Hop(node, 2)]
        if name == "scatter":
            is_unique = node.params["unique_indices"] or node.ins[1].size == node.ins[1].shape[-1]
            sets = node.params["update_jaxpr"] is None and is_zero(node.ins[0])
            return [Hop(node, 2)] if sets and is_unique else []
        if name in ELEMENTWISE:
            return self._elementwise_hops(node)
        if name == "dynamic_update_slice":
            return [Hop(node, 1)] if is_zero(node.ins[0]) else []
        if name == "pad":
            grows = all(low >= 0 and high >= 0 for low, high, _ in node.params["padding_config"])
            return [Hop(node, 0)] if grows and is_zero(node.ins[1]) else []
        if name in _RESHAPES:
            axes = list(node.params.get("broadcast_dimensions", ()))
            plain = axes == sorted(axes) and not (name == "reshape" and node.params["dimensions"])
            return [Hop(node, 0)] if plain and node.ins[0].size == out.size else []
        return [Hop(node, k) for k in range(len(node.ins))] if name in ("concatenate", "transpose") else []

    def _elementwise_hops(self, node: Node) -> list[Hop]:
        """Only a scatter is followed through arithmetic, which would otherwise be done once for each term."""
        name, (out,) = node.name, node.outs
        slots = [k for k in ELEMENTWISE[name] if k < len(node.ins) and node.ins[k] in self.scattered]
        if not slots or (name == "select_n" and (len(node.ins) != 3 or node.ins[0].dtype != bool)):
            return []
        rounds = name == "div" or (name == "convert_element_type" and node.ins[0].dtype.kind == "f")
        if (rounds and out.dtype.kind != "f") or out.dtype == bool:
            return []
        if name in ("select_n", "sub"):
            slots = list(ELEMENTWISE[name])
        elif any(node.ins[k].dtype != out.dtype for k in slots) and name != "convert_element_type":
            return []
        hops = [Hop(node, k) for k in (slots[:1] if name == "mul" else slots)]
        if name in ("div", "mul") and needs(hops[0])[0].value is None:
            return []  # the gradient by such a factor goes through the whole array, so the user must be told
        return hops if all(node.ins[hop.slot].shape == out.shape for hop in hops) else []

    def _times(self, graph: Graph, var: Var, carry: Var) -> int | None:
        """How often `spread` would meet a loop's carry among the terms of `var`; None if that varies."""
        node = self._maker(graph, var)
        if var is carry or node is None:
            return int(var is carry)
        if node.name == "cond":
            counts = {self._times(body, body.outs[node.outs.index(var)], carry) for body in node.bodies}
            return counts.pop() if len(counts) == 1 else None
        if node.name == "loop":
            slot = node.outs.index(var)
            return self._times(graph, node.ins[slot], carry) if self._only_adds(node, slot) else 0
        each = [self._times(graph, term, carry) for term in self._terms(node)]
        return None if None in each else sum(filter(None, each))

    def _only_adds(self, loop: Node, slot: int) -> bool:
        body = loop.bodies[0]
        return self._times(body, body.outs[slot], body.ins[1 + slot]) == 1

    def spread(self, graph: Graph, var: Var, route: Route, carry: Var | None) -> None:
        """`carry` is the running total of the enclosing loop, whose terms are added where they arise."""
        if var is carry or not var.size or is_zero(var):
            return
        node = self._maker(graph, var)
        if node and node.bodies and not self._is_known_in(node, route):
            self._add(graph, var, route, None)
        elif node and node.name == "cond":
            for body in node.bodies:
                self.spread(body, body.outs[node.outs.index(var)], route, carry)
        elif node and node.name == "loop" and self._only_adds(node, slot := node.outs.index(var)):
            self.spread(graph, node.ins[slot], route, carry)
            self.spread(node.bodies[0], node.bodies[0].outs[slot], route, node.bodies[0].ins[1 + slot])
        elif node and (self._terms(node) or self._hops(node)):
            for term in self._terms(node):
                self.spread(graph, term, route, carry)
            for hop in self._hops(node):
                term = node.ins[hop.slot]
                # The update of a scatter is best added whole, a row at a time.
                is_whole = node.name not in ELEMENTWISE and not self._known_throughout(hop)
                follow = self._add if is_whole and term not in self.scattered else self.spread
                follow(graph, term, (hop, *route), None)
        else:
            self._add(graph, var, route, None)

    def _known_throughout(self, hop: Hop) -> bool:
        return all(var.value is not None or var in self.root.ins for var in needs(hop))

    def _is_known_in(self, node: Node, route: Route) -> bool:
        """Whether all that a route needs has been computed before a loop or a branch."""
        makers = [var.node for hop in route for var in needs(hop)]
        return all(maker is None or self.place[maker] < self.place[node] for maker in makers)

    def _add(self, graph: Graph, var: Var, route: Route, _: None) -> None:
        if var.node and var in self.scattered and var.size > _LARGE:
            self.dense.append(var.node)
        others = [other for hop in route for other in needs(hop)]
        params = {"route": route, "buffer": self.buffer}
        self.additions[graph].append(Node("accumulate", [var, *others], [], params))


def needs(hop: Hop) -> list[Var]:
    """The other operands that say where a term lands, or what becomes of its value."""
    node = hop.node
    if node.name.startswith("scatter"):
        return node.ins[1:2]
    if node.name in ("div", "mul"):
        return [node.ins[1 - hop.slot]]
    return {"dynamic_update_slice": node.ins[2:], "select_n": node.ins[:1]}.get(node.name, [])


def _scattered(root: Graph) -> set[Var]:
    """The arrays beyond the registers that come from a scatter of fewer elements than they have."""
    found: set[Var] = set()

    def visit(graph: Graph) -> None:
        for node in graph.nodes:
            for body in node.bodies:
                visit(body)
            sources = [*node.ins, *(var for body in node.bodies for var in body.outs)]
            sizes = {var.size for var in sources if var in found}
            if node.name.startswith("scatter") and REGISTERS < node.outs[0].size > node.ins[2].size:
                sizes.add(node.outs[0].size)
            found.update(var for var in node.outs if var.size in sizes)

    visit(root)
    return found
