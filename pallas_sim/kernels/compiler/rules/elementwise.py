"""Rules for primitives that act on each element alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.compiler.arrays import Array, Position, computed, reusable
from pallas_sim.kernels.compiler.graph import Node
from pallas_sim.kernels.compiler.scalar.builder import Builder
from pallas_sim.kernels.compiler.scalar.ir import BOOL, Value
from pallas_sim.kernels.compiler.scalar.operations import FUNCTIONS, SCALAR_OPS
from pallas_sim.kernels.compiler.scalariser import Scalariser


def _elementwise(scalar: Callable[..., Value]) -> Callable[..., Array]:
    def rule(s: Scalariser, node: Node, *operands: Array) -> Array:
        (out,) = node.outs
        operands = tuple(x if x.size == out.size else reusable(x) for x in operands)

        def element(position: Position) -> Value:
            # Operands are scalars or of the result's rank, where an axis of one element broadcasts.
            values = {x: x.at(tuple(i if n > 1 else 0 for i, n in zip(position, x.shape))) for x in distinct}
            return scalar(s.b, node, *(values[x] for x in operands))

        distinct = list(dict.fromkeys(operands))
        cost = 8 if node.name in FUNCTIONS or node.name in ("div", "sqrt", "rsqrt") else 1
        return computed(s.b, out.shape, out.dtype, element, distinct, cost)

    return rule


def combine(b: Builder, name: str, *values: Value) -> Value:
    """An operation by its primitive's name. Back ends see only logic, never arithmetic, on booleans."""
    if values[0].dtype == BOOL:
        if name in ("lt", "le", "gt", "ge"):
            low, high = values if name[0] == "l" else values[::-1]
            return b.op("and" if name[1] == "t" else "or", b.op("not", low), high)
        name = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(name, name)
    return b.op(name, *values)


def _plain(b: Builder, node: Node, *values: Value) -> Value:
    if node.name in ("mul", "pow"):  # these two allow an operand of another type than the result
        values = tuple(b.convert(value, node.outs[0].dtype) for value in values)
    return combine(b, node.name, *values)


def _select_n(b: Builder, node: Node, which: Value, *cases: Value) -> Value:
    result = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = which if which.dtype == BOOL else b.op("ge", which, b.const(k, which.dtype))
        result = b.op("select", chosen, case, result)
    return result


def _bitcast(b: Builder, node: Node, value: Value) -> Value:
    dtype = node.outs[0].dtype
    return value if dtype == value.dtype else b.op("bitcast", value, dtype=dtype)


def _bitcast_rule(s: Scalariser, node: Node, x: Array) -> Array:
    if x.shape != node.outs[0].shape:
        raise Unsupported("'bitcast_convert_type' between types of different widths")
    return _elementwise(_bitcast)(s, node, x)


def _round(b: Builder, node: Node, value: Value) -> Value:
    return b.op("round_even" if node.params["rounding_method"] else "round_away", value)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*SCALAR_OPS, "rounded_mul"), _elementwise(_plain)),
    "bitcast_convert_type": _bitcast_rule,
    "convert_element_type": _elementwise(lambda b, node, value: b.convert(value, node.outs[0].dtype)),
    "lowest_in_block": _elementwise(lambda b, node, x: b.op(node.name, x) if x.region else x),
    **dict.fromkeys(("plus_lane", "plus_lanes"), _elementwise(lambda b, node, x: b.op(node.name, x))),
    "from_lane": _elementwise(lambda b, node, x, k: b.op(node.name, x, k, dtype=x.dtype) if x.region else x),
    "round": _elementwise(_round),
    "select_n": _elementwise(_select_n),
}
