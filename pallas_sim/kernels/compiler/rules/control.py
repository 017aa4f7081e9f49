"""Rules for branches and loops: they choose the form in which each array crosses the region's border."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pallas_sim.kernels.compiler.arrays import REGISTERS, SMALL, Array, Registers, Stored
from pallas_sim.kernels.compiler.graph import Graph, Node, Var
from pallas_sim.kernels.compiler.scalar.builder import Builder
from pallas_sim.kernels.compiler.scalar.ir import Value
from pallas_sim.kernels.compiler.scalariser import Scalariser


def _in_memory(s: Scalariser, var: Var, *versions: Array) -> bool:
    if var.size > REGISTERS or (var.size > SMALL // 2 and var in s.usage.indexed):
        return True
    return var.size > SMALL and any(x.reads for x in versions)


def _flattened(s: Scalariser, arrays: Sequence[Array], in_memory: Sequence[bool]) -> list[Value]:
    return [
        v for x, stored in zip(arrays, in_memory) for v in ([s.overwritable(x)] if stored else x.scalars())
    ]


def _arrays(
    b: Builder, variables: Sequence[Var], in_memory: Sequence[bool], values: Iterator[Value]
) -> list[Array]:
    return [
        Stored(b, var.shape, next(values))
        if stored
        else Registers(b, var.shape, var.dtype, [next(values) for _ in range(var.size)])
        for var, stored in zip(variables, in_memory)
    ]


def _cond(s: Scalariser, node: Node, index: Array, first: int = 0) -> list[Array]:
    b, which = s.b, index.at(())
    if first == len(node.bodies) - 1:
        return s.run(node.bodies[first], [])
    if which.op and which.op.name == "convert" and which.op.args[0].dtype == bool and not first:
        later = which.op.args[0]
    else:
        later = b.op("gt", which, b.const(first, which.dtype))
    if later.region is None:
        return _cond(s, node, index, first + 1) if later.const else s.run(node.bodies[first], [])
    then, otherwise = b.child(), b.child()
    with b.inside(otherwise):
        seconds = s.run(node.bodies[first], [])
    with b.inside(then):
        firsts = _cond(s, node, index, first + 1)
    in_memory = [_in_memory(s, *versions) for versions in zip(node.outs, firsts, seconds)]
    for region, arrays in ((then, firsts), (otherwise, seconds)):
        with b.inside(region):
            region.results = _flattened(s, arrays, in_memory)
    return _arrays(b, node.outs, in_memory, iter(b.branch(later, then, otherwise)))


def _stride(before: Var, after: Var) -> int | None:
    """How much an integer carry grows with each trip, if that is constant."""
    if before.shape or before.dtype.kind != "i" or not after.node or after.node.name != "add":
        return None
    first, second = after.node.ins
    return int(second.value) if first is before and second.value is not None else None


def _limit(
    s: Scalariser, test: Graph, slot: int, inits: Sequence[Array], fixed: Sequence[bool]
) -> int | None:
    """An upper bound on a carry inside the loop, from a condition of the form `carry < limit`."""
    comparison = test.outs[0].node
    if not comparison or comparison.name != "lt" or comparison.ins[0] is not test.ins[slot]:
        return None
    limit = comparison.ins[1]
    if limit in test.ins:
        return inits[test.ins.index(limit)].at(()).high - 1 if fixed[test.ins.index(limit)] else None
    return None if limit.node in test.nodes else s[limit].at(()).high - 1


def _loop(s: Scalariser, node: Node, *inits: Array) -> list[Array]:
    b, body, trips = s.b, node.bodies[0], node.params["trips"]
    test = node.bodies[-1]
    fixed = [before is after for before, after in zip(body.ins[1:], body.outs)]
    moving = [slot for slot in range(len(inits)) if not fixed[slot]]
    variables = [body.ins[1 + slot] for slot in moving]
    in_memory = [_in_memory(s, var, inits[slot]) for var, slot in zip(variables, moving)]

    def carries(values: Sequence[Value]) -> list[Array]:
        changed = dict(zip(moving, _arrays(b, variables, in_memory, iter(values))))
        return [changed.get(slot, init) for slot, init in enumerate(inits)]

    def counted(slot: int, counter: Value, carry: Array) -> Array:
        # As a function of the counter, a loop index has a range, and is uniform if its start is.
        stride = _stride(body.ins[1 + slot], body.outs[slot])
        if stride is None:
            return carry
        start = inits[slot].at(())
        value = b.op("add", b.op("mul", b.convert(counter, start.dtype), b.const(stride, start.dtype)), start)
        if (
            trips is None
            and stride == 1
            and (limit := _limit(s, test, slot, inits, fixed)) is not None
            and limit < 2**30
        ):
            value = b.clamp(value, start.low, max(limit, start.low))  # changes only lanes that have finished
        return Registers(b, (), carry.dtype, [value])

    def advance(counter: Value, *values: Value) -> list[Value]:
        now = [counted(slot, counter, carry) for slot, carry in enumerate(carries(values))]
        after = s.run(body, [Registers(b, (), counter.dtype, [counter]), *now])
        yielded = _flattened(s, [after[slot] for slot in moving], in_memory)
        return yielded if trips else [s.run(test, carries(yielded))[0].at(()), *yielded]

    go = trips or s.run(test, inits)[0].at(())
    return carries(b.loop(go, _flattened(s, [inits[slot] for slot in moving], in_memory), advance))


RULES: dict[str, Callable[..., Any]] = {"cond": _cond, "loop": _loop}
