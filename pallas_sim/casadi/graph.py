"""The scalar expression graph that every CasADi function is reduced to."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


class Node:
    """One operation of `operations.py`, or an "input", a "const" or a "lookup" in a constant table."""

    __slots__ = ("args", "op", "value")

    def __init__(self, op: str, args: tuple["Node", ...] = (), value: Any = None) -> None:
        self.op, self.args, self.value = op, args, value

    def __add__(self, other: "Term") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Term") -> "Node":
        return apply("sub", self, other)

    def __mul__(self, other: "Term") -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: "Term") -> "Node":
        return apply("div", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __lt__(self, other: "Term") -> "Node":
        return apply("lt", self, other)

    def __le__(self, other: "Term") -> "Node":
        return apply("le", self, other)

    def __gt__(self, other: "Term") -> "Node":
        return apply("lt", other, self)

    def __ge__(self, other: "Term") -> "Node":
        return apply("le", other, self)

    def __and__(self, other: "Node") -> "Node":
        return apply("and", self, other)

    __radd__, __rmul__ = __add__, __mul__


Term = Node | float


def const(value: float) -> Node:
    return Node("const", (), float(value))


ZERO, ONE = const(0), const(1)  # ZERO also stands for an entry that is not in a sparsity pattern


def as_node(term: Term) -> Node:
    return term if isinstance(term, Node) else const(term)


def apply(op: str, *args: Term) -> Node:
    return Node(op, tuple(map(as_node, args)))


def select(condition: Node, yes: Term, no: Term) -> Node:
    return yes if yes is no and isinstance(yes, Node) else apply("select", condition, yes, no)


def lookup(table: np.ndarray, index: Node) -> Node:
    return Node("lookup", (index,), table)


def total(terms: Iterable[Node]) -> Node:
    present = [term for term in terms if term is not ZERO]
    return functools.reduce(Node.__add__, present) if present else ZERO


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A function from scalars to scalars."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    constants: Sequence[Node]
    steps: Sequence[Node]  # the operations that the outputs need, each after its arguments

    @staticmethod
    def of(inputs: Sequence[Node], outputs: Sequence[Node]) -> "Program":
        seen = set(inputs)
        constants: list[Node] = []
        steps: list[Node] = []
        pending = [(node, False) for node in reversed(outputs)]
        while pending:  # depth first, without recursion: chains can be a million operations long
            node, ready = pending.pop()
            if ready:
                (steps if node.args else constants).append(node)
            elif node not in seen:
                seen.add(node)
                pending.append((node, True))
                pending += [(arg, False) for arg in reversed(node.args) if arg not in seen]
        return Program(inputs, outputs, constants, steps)

    def _cache_key(self) -> bytes:
        return self._digest

    @functools.cached_property
    def _digest(self) -> bytes:
        nodes = [*self.inputs, *self.constants, *self.steps]
        place = {node: k for k, node in enumerate(nodes)}
        tables = {id(node.value): node.value for node in self.steps if node.op == "lookup"}
        sums = {key: hashlib.sha256(table.tobytes()).digest() for key, table in tables.items()}
        rows = [(x.op, sums.get(id(x.value), x.value), *map(place.get, x.args)) for x in nodes]
        return hashlib.sha256(repr((rows, list(map(place.get, self.outputs)))).encode()).digest()

    def inline(self, args: Sequence[Node]) -> list[Node]:
        """The outputs as expressions of `args`."""
        copies = dict(zip(self.inputs, args, strict=True))
        for node in self.steps:
            copies[node] = Node(node.op, tuple([copies.get(arg, arg) for arg in node.args]), node.value)
        return [copies.get(node, node) for node in self.outputs]
