"""Rules for sums, extrema and matrix products. Terms are combined in index order, long sums in blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_sim.kernels.compiler.arrays import (
    REGISTERS,
    SMALL,
    Array,
    Formula,
    Position,
    Registers,
    Shape,
    positions,
    reusable,
    sweep,
)
from pallas_sim.kernels.compiler.graph import Node, Var
from pallas_sim.kernels.compiler.long_sums import SHORT, block_size
from pallas_sim.kernels.compiler.rules.elementwise import combine
from pallas_sim.kernels.compiler.scalar import fold
from pallas_sim.kernels.compiler.scalar.builder import Builder
from pallas_sim.kernels.compiler.scalar.ir import Index, Value
from pallas_sim.kernels.compiler.scalariser import Scalariser

_UNROLLED_TERMS = 512  # in all, where the operands are small or in registers


def _sum_in_blocks(
    b: Builder, over: Shape, zeros: Sequence[Value], add: Callable[..., Sequence[Value]], unroll: int
) -> list[Value]:
    """`sweep`, for totals to which `add(position, *totals)` adds one term each."""
    if math.prod(over) <= SHORT:
        return sweep(b, over, zeros, add, unroll)
    size = block_size(over[0])
    whole, rest = divmod(over[0], size)

    def add_rows(first: Index, rows: int, totals: Sequence[Value]) -> list[Value]:
        def add_term(at: Position, *now: Value) -> Sequence[Value]:
            return add((first, *at) if rows == 1 else (first + at[0], *at[1:]), *now)

        sums = _sum_in_blocks(b, over[1:] if rows == 1 else (rows, *over[1:]), zeros, add_term, unroll)
        return [b.op("add", total, part) for total, part in zip(totals, sums)]

    def add_block(block: Position, *totals: Value) -> list[Value]:
        return add_rows(block[0] * size, size, totals)

    totals = sweep(b, (whole,), zeros, add_block, whole if unroll >= math.prod(over) else 1)
    return add_rows(whole * size, rest, totals) if rest else totals


def _reduced(
    b: Builder,
    out: Var,
    operands: Sequence[Array],
    over: Shape,
    start: list[Value],
    step: Callable[..., list[Value]],
    is_sum: bool = False,
) -> Array:
    """Each element is the first accumulator of `step(position, term position, *accumulators)`."""
    terms, width = math.prod(over), len(start)
    through = _sum_in_blocks if is_sum and out.dtype.kind == "f" else sweep
    held = all(isinstance(x, Registers) or x.size <= REGISTERS for x in operands)
    unrolled = held and (
        terms <= SMALL or any(isinstance(x, Registers) and x.size >= terms for x in operands)
    )
    unrolled &= out.size * terms <= _UNROLLED_TERMS and out.size <= REGISTERS
    if not unrolled and out.size > SMALL:

        def element(position: Position) -> Value:
            return through(b, over, start, lambda term, *now: step(position, term, *now), SMALL)[0]

        return Formula(b, out.shape, out.dtype, element, operands, cost=16)
    # One loop serves all the elements, whose independent chains then overlap.
    places = positions(out.shape)

    def advance(term: Position, *now: Value) -> list[Value]:
        return [
            v for k, place in enumerate(places) for v in step(place, term, *now[k * width : (k + 1) * width])
        ]

    unroll = max(1, terms if unrolled else SMALL // out.size)
    return Registers(b, out.shape, out.dtype, through(b, over, start * out.size, advance, unroll)[::width])


def _merged(rank: int, *parts: tuple[Sequence[int], Position]) -> Position:
    """A position from (axes, indices) parts; the last part, without axes, fills the remaining axes."""
    placed = {axis: i for axes, indices in parts[:-1] for axis, i in zip(axes, indices)}
    rest = iter(parts[-1][1])
    return tuple(placed[axis] if axis in placed else next(rest) for axis in range(rank))


def _identity(b: Builder, name: str, dtype: np.dtype) -> Value:
    least, greatest = (-np.inf, np.inf) if dtype.kind == "f" else fold.limits(dtype)
    all_bits = -1 if dtype.kind == "i" else greatest
    return b.const({"mul": 1, "max": least, "min": greatest, "and": all_bits}.get(name, 0), dtype)


def _reduce(name: str) -> Callable[..., Array]:
    def rule(s: Scalariser, node: Node, x: Array) -> Array:
        axes = sorted(node.params["axes"])
        start = _identity(s.b, name, x.dtype)

        def step(position: Position, term: Position, total: Value) -> list[Value]:
            value = x.at(_merged(len(x.shape), (axes, term), ((), position)))
            return [value if total is start else combine(s.b, name, total, value)]

        over = tuple(x.shape[axis] for axis in axes)
        return _reduced(s.b, node.outs[0], [x], over, [start], step, is_sum=name == "add")

    return rule


def _arg_extremum(s: Scalariser, node: Node, x: Array) -> Array:
    b, (out,), axes = s.b, node.outs, node.params["axes"]
    name = node.name.removeprefix("arg")

    def step(position: Position, term: Position, winner: Value, best: Value) -> list[Value]:
        value = x.at(_merged(len(x.shape), (axes, term), ((), position)))
        better = combine(b, "gt" if name == "max" else "lt", value, best)
        if x.dtype.kind == "f":  # the first NaN wins
            better = b.op("or", better, b.op("and", b.op("ne", value, value), b.op("eq", best, best)))
        return [
            b.op("select", better, b.value(term[0], out.dtype), winner),
            b.op("select", better, value, best),
        ]

    return _reduced(
        b, out, [x], (x.shape[axes[0]],), [b.const(0, out.dtype), _identity(b, name, x.dtype)], step
    )


def _dot_general(s: Scalariser, node: Node, left: Array, right: Array) -> Array:
    b, (out,) = s.b, node.outs
    (left_summed, right_summed), (left_batch, right_batch) = node.params["dimension_numbers"]
    first, second = len(left_batch), len(left.shape) - len(left_summed)
    over = tuple(left.shape[axis] for axis in left_summed)
    for x in (left, right):
        if out.size * math.prod(over) > x.size:
            reusable(x, cost=0)

    def step(position: Position, term: Position, total: Value) -> list[Value]:
        batch = position[:first]
        p = left.at(
            _merged(len(left.shape), (left_summed, term), (left_batch, batch), ((), position[first:second]))
        )
        q = right.at(
            _merged(len(right.shape), (right_summed, term), (right_batch, batch), ((), position[second:]))
        )
        return [combine(b, "add", total, combine(b, "mul", b.convert(p, out.dtype), b.convert(q, out.dtype)))]

    return _reduced(b, out, [left, right], over, [b.const(0, out.dtype)], step, is_sum=True)


RULES: dict[str, Callable[..., Any]] = {
    "argmax": _arg_extremum,
    "argmin": _arg_extremum,
    "dot_general": _dot_general,
    "reduce_prod": _reduce("mul"),
    "reduce_sum": _reduce("add"),
    **{f"reduce_{name}": _reduce(name) for name in ("max", "min", "and", "or", "xor")},
}
