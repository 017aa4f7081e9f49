"""The walk over a graph that applies a rule to each node, and the arrays that the rules work on."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.compiler.arrays import SMALL, Array, Formula, Registers, Stored, Undefined, reusable
from pallas_sim.kernels.compiler.graph import Graph, Node, Var
from pallas_sim.kernels.compiler.scalar.builder import Builder
from pallas_sim.kernels.compiler.scalar.ir import Buffer, Value
from pallas_sim.kernels.compiler.usage import Usage


class Scalariser:
    def __init__(
        self, graph: Graph, inputs: dict[Var, Buffer], rules: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._rules = rules
        self.b = Builder()
        self.usage = Usage(graph)
        self.buffers = inputs
        self._env: dict[Var, Array] = {}
        self._readers: dict[Value, list[tuple[Formula, Var]]] = collections.defaultdict(list)
        self._place = 0

    def __getitem__(self, var: Var) -> Array:
        if var not in self._env:
            with self.b.inside(self.b.root):
                self._env[var] = self._outside(var)
        return self._env[var]

    def _outside(self, var: Var) -> Array:
        if var.value is None:
            return Stored(self.b, var.shape, self.b.input(self.buffers[var]))
        if var.size > SMALL:
            return Stored(self.b, var.shape, self.b.table(var.value))
        return Registers(self.b, var.shape, var.dtype, [self.b.const(x, var.dtype) for x in var.value.flat])

    def run(self, graph: Graph, args: Sequence[Array]) -> list[Array]:
        self._env.update(zip(graph.ins, args))
        for node in graph.nodes:
            self._place = self.usage.place[node]
            try:
                results = self._apply(node)
            except Unsupported as error:
                raise Unsupported(error.what, error.line or compat.source_line(node.source)) from None
            for var, result in zip(node.outs, results, strict=True):
                self._bind(var, result)
        return [self[var] for var in graph.outs]

    def _apply(self, node: Node) -> Sequence[Array]:
        if node.outs and not node.bodies and not any(var.size for var in node.outs):
            return [Undefined(self.b, var.shape, var.dtype) for var in node.outs]
        results = self._rules[node.name](self, node, *map(self.__getitem__, node.ins))
        return [results] if isinstance(results, Array) else results

    def _bind(self, var: Var, array: Array) -> None:
        # The bound on a formula with one use keeps the recursion through a long chain shallow.
        is_reread = self.usage.count[var] > 1 and var not in self.usage.sampled
        self._env[var] = reusable(array) if is_reread else reusable(array, cost=48)
        if isinstance(array, Formula):
            for memory in array.reads:
                self._readers[memory].append((array, var))

    def overwritable(self, x: Array) -> Value:
        """`x` in memory that is about to change. Formulas that still need its present contents settle."""
        memory = x.written()
        if not (memory.op and memory.op.name == "input" and memory.op.attr.layout is None):
            for formula, var in self._readers.pop(memory, ()):
                if self.usage.last.get(var, 0) >= self._place:
                    formula.settle()
        return memory
