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
from pallas_sim.kernels.compiler.sums import Hop, indices_of


def _moved(s: Scalariser, hop: Hop, position: Position) -> tuple[Position, Value]:
    """Where in a node's result an element of its operand lands, and whether it does."""
    node = hop.node
    if indices_of(node):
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


def _accumulate(s: Scalariser, node: Node, x: Array, *_: Array) -> list[Array]:
    b, route = s.b, node.params["route"]

    def add(position: Position) -> list[Value]:
        value = x.at(position)
        for hop in route:
            position, lands = _moved(s, hop, position)
            value = b.op("select", lands, value, b.const(0, x.dtype))
        b.accumulate(
            node.params["buffer"], flat(position, route[-1].node.outs[0].shape if route else x.shape), value
        )
        return []

    sweep(b, x.shape, [], add, x.size if isinstance(x, Registers) else SMALL)
    return []


RULES: dict[str, Callable[..., Any]] = {"accumulate": _accumulate}
