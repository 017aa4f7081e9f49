"""Rules for the memory accesses of a hand-written block kernel that the CPU runs element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pallas_sim.kernels.compiler.arrays import SMALL, Array, Formula, Position, Registers, computed, sweep
from pallas_sim.kernels.compiler.graph import Node
from pallas_sim.kernels.compiler.rules.elementwise import combine
from pallas_sim.kernels.compiler.scalar.ir import Index, Value
from pallas_sim.kernels.compiler.scalariser import Scalariser


def _address(
    s: Scalariser, node: Node, index: Array, mask: tuple[Array, ...], at: Position
) -> tuple[Index, Value]:
    """The element that position `at` of an access means, and whether it is active; if not, element 0."""
    b = s.b
    address = (b.index(index.at(at)) if index.shape else b.index(index.at(())) + sum(at)) + node.params[
        "offset"
    ]
    if not mask:
        return address, b.true
    active = mask[0].at(at)
    return b.index(b.op("select", active, b.value(address), b.value(0))), active


def _read(s: Scalariser, node: Node, ref: Array, index: Array, *mask: Array) -> Array:
    (out,) = node.outs
    buffer = s.buffers[node.ins[0]]

    def element(position: Position) -> Value:
        address, _ = _address(s, node, index, mask, position)
        return ref.at((address,)) if buffer.kind == "input" else s.b.read(buffer, address)

    result = computed(s.b, out.shape, out.dtype, element, [index, *mask], cost=1)
    return result if buffer.kind == "input" else _now(result)


def _now(x: Array) -> Array:
    """Computes a formula before any later write can change what it reads."""
    if isinstance(x, Formula):
        x.settle()
    return x


def _write(s: Scalariser, node: Node, ref: Array, index: Array, value: Array, *mask: Array) -> list[Array]:
    def write(position: Position) -> list[Value]:
        address, active = _address(s, node, index, mask, position)
        s.b.write(s.buffers[node.ins[0]], address, value.at(position), active)
        return []

    sweep(s.b, value.shape, [], write, value.size if isinstance(value, Registers) else SMALL)
    return []


def _update(s: Scalariser, node: Node, ref: Array, index: Array, value: Array, *mask: Array) -> Array:
    b, buffer = s.b, s.buffers[node.ins[0]]

    def element(position: Position) -> Value:
        address, active = _address(s, node, index, mask, position)
        old = b.read(buffer, address)
        b.write(buffer, address, combine(b, node.params["how"], old, value.at(position)), active)
        return old

    return _now(computed(b, value.shape, value.dtype, element, cost=1))


RULES: dict[str, Callable[..., Any]] = {
    "program_id": lambda s, node: Registers(s.b, (), node.outs[0].dtype, [s.b.program_id()]),
    "read": _read,
    "update": _update,
    "write": _write,
}
