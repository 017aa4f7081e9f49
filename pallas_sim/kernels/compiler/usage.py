"""How a graph uses each variable, which decides whether an array lives in registers or in memory."""

import collections

from pallas_sim.kernels.compiler.graph import Graph, Node, Var

_SCATTERS = {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
_INDEX_OPERANDS = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    **dict.fromkeys(["gather", *_SCATTERS], slice(1, 2)),
}
_UPDATES = {"dynamic_update_slice", *_SCATTERS}


class Usage:
    def __init__(self, graph: Graph) -> None:
        self.place: dict[Node, int] = {}  # in program order
        self.last: dict[Var, int] = {}  # the place of the last use
        self.count: collections.Counter[Var] = collections.Counter()  # a use in an inner body counts twice
        self.indexed: set[Var] = set()  # read or updated at an index not known until run time
        self._depth: dict[Var, int] = {}
        self._constant: set[Var] = set()
        self._visit(graph, 0)
        self._spread(graph)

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
        """Marks indexed variables, and the earlier versions of them that they update."""
        for node in reversed(graph.nodes):
            for body in node.bodies if node.name == "cond" else ():
                self.indexed.update(out for out, var in zip(body.outs, node.outs) if var in self.indexed)
            for body in node.bodies:
                self._spread(body)
            if node.name == "loop":
                carried = zip(node.ins, node.bodies[0].ins[1:])
                self.indexed.update(init for init, carry in carried if carry in self.indexed)
            elif node.name in _INDEX_OPERANDS:
                dynamic = not self._all_constant(node.ins[_INDEX_OPERANDS[node.name]])
                if dynamic or (node.name in _UPDATES and node.outs[0] in self.indexed):
                    self.indexed.add(node.ins[0])
