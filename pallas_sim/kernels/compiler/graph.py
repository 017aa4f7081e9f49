"""The array program: a jaxpr with its calls inlined and only two forms of control flow.

Bodies refer to outer variables directly. The two forms are
    cond:  ins = [index]; one body per branch, without parameters.
    loop:  ins = initial carries; bodies[0] maps (counter, *carries) to new carries. It runs params["trips"]
           times or, if that is None, while bodies[1] of the carries is true.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    shape: tuple[int, ...]
    dtype: Any
    value: np.ndarray | None = None  # set for a constant
    node: "Node | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    name: str
    ins: list[Var]
    outs: list[Var]
    params: dict[str, Any]
    source: Any = None
    primitive: Any = None
    bodies: tuple["Graph", ...] = ()


@dataclasses.dataclass(eq=False, slots=True)
class Graph:
    ins: list[Var]
    nodes: list[Node]
    outs: list[Var]


def constant(value: Any, dtype: Any = None) -> Var:
    array = np.asarray(value, dtype)
    return Var(array.shape, array.dtype, array)


def is_zero(var: Var) -> bool:
    if var.value is not None:
        return not var.value.any()
    keeps_zeros = ("broadcast_in_dim", "convert_element_type", "reduce_sum", "reshape", "squeeze")
    return bool(var.node and var.node.name in keeps_zeros and is_zero(var.node.ins[0]))


def walk(graph: Graph) -> Iterator[Node]:
    """Every node, each before the nodes of its bodies."""
    for node in graph.nodes:
        yield node
        for body in node.bodies:
            yield from walk(body)


def render(graph: Graph) -> str:
    """The graph as text."""
    names: dict[Var, str] = {}

    def name(var: Var) -> str:
        if var.value is not None:
            return str(var.value) if not var.shape else f"table{list(var.shape)}"
        return names.setdefault(var, f"v{len(names)}")

    def typed(variables: list[Var]) -> str:
        return ", ".join(f"{name(var)}: {var.dtype}{list(var.shape)}" for var in variables)

    def lines(body: Graph, indent: str) -> Iterator[str]:
        yield f"{indent}({typed(body.ins)}) ->"
        for node in body.nodes:
            yield f"{indent}  {typed(node.outs)} = {node.name} {' '.join(map(name, node.ins))}"
            for inner in node.bodies:
                yield from lines(inner, indent + "    ")
        yield f"{indent}  yield {' '.join(map(name, body.outs))}"

    return "\n".join(lines(graph, ""))
