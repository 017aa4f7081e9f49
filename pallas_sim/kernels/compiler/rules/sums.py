"""The rule for `accumulate`, which adds an item's array into a sum over all items."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pallas_sim.kernels.compiler.arrays import SMALL, Array, Position, Registers, flat, sweep
from pallas_sim.kernels.compiler.graph import Node
from pallas_sim.kernels.compiler.rules.indexing import destination
from pallas_sim.kernels.compiler.rules.shapes import regrouping
from pallas_sim.kernels.compiler.scalar.ir import Value
from pallas_sim.kernels.compiler.scalariser import Scalariser
from pallas_sim.kernels.compiler.sums import ELEMENTWISE, Hop, needs


def _moved(s: Scalariser, hop: Hop, position: Position) -> tuple[Position, Value]:
    """Where in a node's result an element of its operand lands, and whether it does."""
    node = hop.node
    if node.name in ELEMENTWISE:
        return position, s.b.true
    if needs(hop):
        return destination(s, node)(position)
    if node.name == "pad":
        config = node.params["padding_config"]
        position = tuple(i * (int(gap) + 1) + int(low) for i, (low, _, gap) in zip(position, config))
    elif node.name == "transpose":
        position = tuple(position[axis] for axis in node.params["permutation"])
    elif node.name == "concatenate":
        axis = node.params["dimension"]
        start = sum(var.shape[axis] for var in node.ins[: hop.slot])
        position = tuple(i + start if k == axis else i for k, i in enumerate(position))
    else:
        position = regrouping(node.ins[hop.slot].shape, node.outs[0].shape)(position)
    return position, s.b.true


def _changed(s: Scalariser, hop: Hop, value: Value, position: Position) -> Value:
    """What an element of its operand adds to a node's result."""
    b, name = s.b, hop.node.name
    if name in ("neg", "scatter-sub") or (name == "sub" and hop.slot):
        return b.op("sub", b.const(0, value.dtype), value)
    if name == "convert_element_type":
        return b.convert(value, hop.node.outs[0].dtype)
    if name not in ("div", "mul", "select_n"):
        return value
    other = s[needs(hop)[0]]
    element = other.at(tuple(i if size > 1 else 0 for i, size in zip(position, other.shape)))
    if name != "select_n":
        return b.op(name, value, element)
    zero = b.const(0, value.dtype)
    return b.op("select", element, *((value, zero) if hop.slot == 2 else (zero, value)))


def _accumulate(s: Scalariser, node: Node, x: Array, *_: Array) -> list[Array]:
    b, route = s.b, node.params["route"]

    def add(position: Position) -> list[Value]:
        value, lands = x.at(position), b.true
        for hop in route:
            value = _changed(s, hop, value, position)
            position, is_inside = _moved(s, hop, position)
            lands = b.op("and", lands, is_inside)
        value = b.op("select", lands, value, b.const(0, value.dtype))
        b.accumulate(
            node.params["buffer"], flat(position, route[-1].node.outs[0].shape if route else x.shape), value
        )
        return []

    sweep(b, x.shape, [], add, x.size if isinstance(x, Registers) else SMALL)
    return []


RULES: dict[str, Callable[..., Any]] = {"accumulate": _accumulate}
