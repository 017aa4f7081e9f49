"""How a graph uses each variable, which decides whether an array lives in registers or in memory."""

import collections
from collections.abc import Iterable, Sequence

from pallas_sim.kernels.compiler.graph import Graph, Node, Var, walk

_SCATTERS = {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
_INDEX_OPERANDS = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    **dict.fromkeys(["gather", *_SCATTERS], slice(1, 2)),
}
_UPDATES = {"dynamic_update_slice", *_SCATTERS}
_LINEAR = {"add", "broadcast_in_dim", "div", "mul", "neg", "reshape", "select_n", "sub"}
_LARGE, _FEW = 1024, 8  # elements; and a lookup reads less than one in so many


class Usage:
    def __init__(self, graph: Graph) -> None:
        self.place: dict[Node, int] = {}  # in program order
        self.last: dict[Var, int] = {}  # the place of the last use
        self.count: collections.Counter[Var] = collections.Counter()  # a use in an inner body counts twice
        self.indexed: set[Var] = set()  # read or updated at an index not known until run time
        self.added = {var for node in walk(graph) if node.name == "add" for var in node.ins}
        self._depth: dict[Var, int] = {}
        self._constant: set[Var] = set()
        self._visit(graph, 0)
        self._spread(graph)
        self.sampled = _sampled(graph)  # large, and read at so few places that it is best never written out

    def _use(self, variables: list[Var], depth: int) -> None:
        for var in set(variables):
            self.last[var] = len(self.place)
            self.count[var] += 1 if self._depth.get(var) == depth else 2

    def _visit(self, graph: Graph, depth: int) -> None:
        for node in graph.nodes:
            self.place[node] = len(self.place) + 1
            self._use(node.ins, depth)
            self._depth.update(dict.fromkeys(node.outs, depth))
            for body in node.bodies:
                self._visit(body, depth + 1)
            if not node.bodies and self._all_constant(node.ins):
                self._constant.update(node.outs)
        self._use(graph.outs, depth)

    def _all_constant(self, variables: list[Var]) -> bool:
        return all(var.value is not None or var in self._constant for var in variables)

    def _spread(self, graph: Graph) -> None:
        """Marks indexed variables and all other versions of them, so that they keep one form throughout."""
        versions: dict[Var, list[Var]] = collections.defaultdict(list)
        pending = []
        for node in walk(graph):
            for group in _versions(node):
                for var in group:
                    versions[var] += group
            if node.name in _INDEX_OPERANDS and not self._all_constant(node.ins[_INDEX_OPERANDS[node.name]]):
                pending.append(node.ins[0])
        while pending:
            if (var := pending.pop()) not in self.indexed:
                self.indexed.add(var)
                pending += versions[var]


def _sampled(graph: Graph) -> set[Var]:
    """Such as the cotangent of a large sum, which an item scales or masks and then reads one row of."""
    nodes = list(walk(graph))
    whole = {var for body in (graph, *(x for node in nodes for x in node.bodies)) for var in body.outs}
    found: set[Var] = set()
    for node in reversed(nodes):
        is_lookup = node.name in ("dynamic_slice", "gather") and node.outs[0].size * _FEW < node.ins[0].size
        passes_on = node.name in _LINEAR and node.outs[0] in found and node.outs[0] not in whole
        sampled = node.ins[:1] if is_lookup else node.ins if passes_on else []
        found.update(var for var in sampled if var.size > _LARGE)
        whole.update(var for var in node.ins if var not in sampled)
    return found - whole


def _versions(node: Node) -> Iterable[Sequence[Var]]:
    """Groups of variables that are one array before and after the node."""
    if node.name == "loop":
        return zip(node.ins, node.outs, node.bodies[0].ins[1:], node.bodies[0].outs)
    if node.name == "cond":
        return zip(node.outs, *(body.outs for body in node.bodies))
    if node.name == "add" and any(var.node and var.node.name in _UPDATES for var in node.ins):
        return [[*node.ins, *node.outs]]
    return [(node.ins[0], node.outs[0])] if node.name in _UPDATES else []
