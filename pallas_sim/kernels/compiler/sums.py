"""Pass: turns a large result that is summed over the items into additions at the places that it changes.

The cotangent of `state.r[j]` is an array of zeros with one row set. Written out for each of n items, those
would take time and memory of order n^2; here each becomes an `accumulate` of its one row.
"""

import collections
from typing import NamedTuple

from pallas_sim.kernels.compiler.graph import Graph, Node, Var, is_zero, walk
from pallas_sim.kernels.compiler.scalar.ir import Buffer


class Hop(NamedTuple):
    """Operand `slot` of `node` is added somewhere into that node's result."""

    node: Node
    slot: int


Route = tuple[Hop, ...]  # from a term outwards to the sum

_RESHAPES = {"broadcast_in_dim", "reduce_sum", "reshape", "squeeze"}


def accumulate_into(graph: Graph, result: Var, buffer: Buffer) -> None:
    """Adds `accumulate` nodes whose total is `result`. The nodes that made it stay, for `prune` to remove."""
    _Spreader(graph, buffer).spread(graph, result, (), None)


class _Spreader:
    def __init__(self, root: Graph, buffer: Buffer) -> None:
        self.root, self.buffer = root, buffer
        graphs = [root, *(body for node in walk(root) for body in node.bodies)]
        self.owner = {node: graph for graph in graphs for node in graph.nodes}
        self.uses = collections.Counter(var for node in walk(root) for var in node.ins)

    def _maker(self, graph: Graph, var: Var) -> Node | None:
        # A term with several uses is taken whole: following each would take exponential time.
        return var.node if var.node and self.owner.get(var.node) is graph and self.uses[var] <= 1 else None

    def _terms(self, node: Node) -> list[Var]:
        """The operands that are added to the result element for element."""
        if node.name == "add" and all(var.shape == node.outs[0].shape for var in node.ins):
            return node.ins
        return node.ins[:1] if node.name == "scatter-add" else []

    def _hops(self, node: Node) -> list[Hop]:
        """The operands that are added to the result at other positions."""
        name, out = node.name, node.outs[0]
        if name == "scatter-add":
            return [Hop(node, 2)]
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
        if node and node.name == "cond":
            for body in node.bodies:
                self.spread(body, body.outs[node.outs.index(var)], route, carry)
        elif node and node.name == "loop" and self._only_adds(node, slot := node.outs.index(var)):
            self.spread(graph, node.ins[slot], route, carry)
            self.spread(node.bodies[0], node.bodies[0].outs[slot], route, node.bodies[0].ins[1 + slot])
        elif node and (self._terms(node) or self._hops(node)):
            for term in self._terms(node):
                self.spread(graph, term, route, carry)
            for hop in self._hops(node):
                follow = self.spread if self._known_throughout(node) else self._add
                follow(graph, node.ins[hop.slot], (hop, *route), None)
        else:
            self._add(graph, var, route, None)

    def _known_throughout(self, node: Node) -> bool:
        """Whether a node's indices can be used in the loops and branches that come before it."""
        return all(var.value is not None or var in self.root.ins for var in indices_of(node))

    def _add(self, graph: Graph, var: Var, route: Route, _: None) -> None:
        indices = [index for hop in route for index in indices_of(hop.node)]
        graph.nodes.append(Node("accumulate", [var, *indices], [], {"route": route, "buffer": self.buffer}))


def indices_of(node: Node) -> list[Var]:
    return {"dynamic_update_slice": node.ins[2:], "scatter-add": node.ins[1:2]}.get(node.name, [])
