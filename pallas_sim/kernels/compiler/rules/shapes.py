"""Rules for primitives that rearrange elements. Most become a map from new positions to old."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from pallas_sim.kernels.compiler.arrays import (
    REGISTERS,
    SMALL,
    Array,
    Position,
    Registers,
    Shape,
    Stored,
    Undefined,
    computed,
    flat,
    positions,
    reusable,
)
from pallas_sim.kernels.compiler.graph import Node
from pallas_sim.kernels.compiler.rules.indexing import Sparse, overwrite
from pallas_sim.kernels.compiler.scalar.ir import Index, Value
from pallas_sim.kernels.compiler.scalariser import Scalariser


def _view(x: Array, shape: Shape, source: Callable[[Position], Any]) -> Array:
    return computed(x.b, shape, x.dtype, lambda position: x.at(tuple(source(position))), [x])


def _broadcast(s: Scalariser, node: Node, x: Array) -> Array:
    axes, shape = node.params["broadcast_dimensions"], node.outs[0].shape
    if isinstance(x, Undefined):
        return Undefined(s.b, shape, x.dtype)
    if node.outs[0].size > SMALL // 2 and isinstance(x, Registers) and all(v.const == 0 for v in x.values):
        return Sparse(s.b, shape, x.dtype)
    if node.outs[0].size == x.size and list(axes) == sorted(axes):
        return _reshaped(x, shape)
    return _view(reusable(x), shape, lambda p: (p[axis] if n > 1 else 0 for axis, n in zip(axes, x.shape)))


def _transposed(x: Array, order: Shape) -> Array:
    shape = tuple(x.shape[axis] for axis in order)
    return _view(x, shape, lambda p: (p[order.index(axis)] for axis in range(len(order))))


def _matching_groups(new: Shape, old: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold equally many elements, so that other axes need no division."""
    i = j = 0
    while i < len(new) or j < len(old):
        start = i, j
        i, j = min(i + 1, len(new)), min(j + 1, len(old))
        while (difference := math.prod(new[start[0] : i]) - math.prod(old[start[1] : j])) != 0:
            i, j = i + (difference < 0), j + (difference > 0)
        yield slice(start[0], i), slice(start[1], j)


def regrouping(shape: Shape, other: Shape) -> Callable[[Position], Position]:
    """The map from a position in `shape` to that of the same element in a reshape to `other`."""
    new, old = (tuple(n for n in sizes if n > 1) for sizes in (shape, other))
    groups = list(_matching_groups(new, old))

    def convert(position: Position) -> Position:
        position = tuple(i for i, n in zip(position, shape) if n > 1)
        found: list[Index] = []
        for here, there in groups:
            index, sizes = flat(position[here], new[here]), old[there]
            found += [index // math.prod(sizes[k + 1 :]) % n for k, n in enumerate(sizes)]
        return tuple(found.pop(0) if n > 1 else 0 for n in other)

    return convert


def _reshaped(x: Array, shape: Shape) -> Array:
    if isinstance(x, Registers):
        return Registers(x.b, shape, x.dtype, x.values)
    if isinstance(x, Stored):
        return Stored(x.b, shape, x.array)
    return _view(x, shape, regrouping(shape, x.shape))


def _reshape(s: Scalariser, node: Node, x: Array) -> Array:
    order = node.params.get("dimensions") if node.name == "reshape" else None
    return _reshaped(_transposed(x, tuple(order)) if order else x, node.outs[0].shape)


def _slice(s: Scalariser, node: Node, x: Array) -> Array:
    starts, strides = node.params["start_indices"], node.params["strides"] or (1,) * len(x.shape)
    return _view(
        x, node.outs[0].shape, lambda p: (i * int(k) + int(a) for i, k, a in zip(p, strides, starts))
    )


def _reverse(s: Scalariser, node: Node, x: Array) -> Array:
    axes = node.params["dimensions"]
    return _view(
        x, x.shape, lambda p: (i * -1 + (x.shape[k] - 1) if k in axes else i for k, i in enumerate(p))
    )


def _iota(s: Scalariser, node: Node) -> Array:
    (out,) = node.outs
    return computed(s.b, out.shape, out.dtype, lambda p: s.b.value(p[node.params["dimension"]], out.dtype))


def _concatenate(s: Scalariser, node: Node, *parts: Array) -> Array:
    (out,) = node.outs
    axis = node.params["dimension"]
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)

    def shifted(position: Position, start: int) -> Position:
        return (*position[:axis], position[axis] + start, *position[axis + 1 :])

    if all(part.size <= SMALL or isinstance(part, Registers) for part in parts):
        found = {
            shifted(p, k): v for x, k in zip(parts, starts) for p, v in zip(positions(x.shape), x.scalars())
        }
        return Registers(s.b, out.shape, out.dtype, [found[p] for p in positions(out.shape)])
    result: Array = Stored(s.b, out.shape, s.b.alloc(out.dtype, out.size))
    for part, start in zip(parts, starts):
        result = overwrite(s, result, part, lambda p, start=start: (shifted(p, start), s.b.true))  # type: ignore[misc]
    return result


def _pad(s: Scalariser, node: Node, x: Array, filler: Array) -> Array:
    (out,) = node.outs
    b, fill = s.b, filler.at(())

    def element(position: Position) -> Value:
        inside, source = b.true, []
        for i, size, (low, _, gap) in zip(position, x.shape, node.params["padding_config"]):
            step, shifted = int(gap) + 1, b.value(i + -int(low))
            clamped = b.index(b.clamp(shifted, 0, (size - 1) * step))
            source.append(clamped // step)
            inside = b.op("and", inside, b.compare("eq", source[-1] * step, b.index(shifted)))
        return (
            fill
            if inside.const is not None and not inside.const
            else b.op("select", inside, x.at(tuple(source)), fill)
        )

    if not x.size:
        return computed(b, out.shape, out.dtype, lambda _: fill)
    if out.size <= REGISTERS and x.size <= SMALL:
        return Registers(b, out.shape, out.dtype, [element(p) for p in positions(out.shape)])
    return computed(b, out.shape, out.dtype, element, [x], cost=2)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    **dict.fromkeys(
        ("empty", "empty2"), lambda s, node: Undefined(s.b, node.outs[0].shape, node.outs[0].dtype)
    ),
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "squeeze": _reshape,
    "transpose": lambda s, node, x: _transposed(x, tuple(node.params["permutation"])),
}
