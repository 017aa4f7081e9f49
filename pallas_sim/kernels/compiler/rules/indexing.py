"""Rules for reads and updates at computed positions. Out of range, reads clamp or fill and updates drop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.lax import GatherScatterMode

from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.compiler.arrays import (
    REGISTERS,
    SMALL,
    Array,
    Formula,
    Position,
    Registers,
    Shape,
    Stored,
    computed,
    flat,
    positions,
    reusable,
    sweep,
)
from pallas_sim.kernels.compiler.graph import Node, Var
from pallas_sim.kernels.compiler.rules import elementwise
from pallas_sim.kernels.compiler.rules.elementwise import combine
from pallas_sim.kernels.compiler.scalar.builder import Builder
from pallas_sim.kernels.compiler.scalar.ir import Index, Value
from pallas_sim.kernels.compiler.scalariser import Scalariser

# From a position in the update to its position in the target, and whether it is written.
Destination = Callable[[Position], tuple[Position, Value]]


def _clamped(b: Builder, start: Value, last: int) -> tuple[Index, Value]:
    """`start` brought into 0..last, and whether it was there already."""
    clamped = b.clamp(start, 0, last)
    return b.index(clamped), b.true if clamped is start else b.op("eq", clamped, start)


def _window(
    b: Builder, shape: Shape, sizes: Shape, starts: Sequence[Array]
) -> Callable[[Position], Position]:
    corner = [_clamped(b, start.at(()), n - size)[0] for start, n, size in zip(starts, shape, sizes)]
    return lambda position: tuple(start + i for start, i in zip(corner, position))


def _dynamic_slice(s: Scalariser, node: Node, x: Array, *starts: Array) -> Array:
    shape = node.outs[0].shape
    source = _window(s.b, x.shape, shape, starts)
    return computed(s.b, shape, x.dtype, lambda position: x.at(source(position)), [x])


def _locator(
    b: Builder,
    x: Array | Var,
    indices: Array,
    numbers: Sequence[Sequence[int]],
    shape: Sequence[int],
    sizes: Sequence[int],
) -> Destination:
    """XLA's gather and scatter addressing. `sizes` is the window's extent along each axis of `x`."""
    window_axes, dropped, indexed, batched, indices_batched = numbers
    batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    kept = [axis for axis in range(len(x.shape)) if axis not in dropped and axis not in batched]

    def locate(position: Position) -> tuple[Position, Value]:
        batch = tuple(position[axis] for axis in batch_axes)
        found: list[Index] = [0] * len(x.shape)
        inside = b.true
        for k, axis in enumerate(indexed):
            found[axis], fits = _clamped(b, indices.at((*batch, k)), x.shape[axis] - sizes[axis])
            inside = b.op("and", inside, fits)
        for axis, batch_axis in zip(batched, indices_batched):
            found[axis] = batch[batch_axis]
        for axis, window_axis in zip(kept, window_axes):
            found[axis] = found[axis] + position[window_axis]
        return tuple(found), inside

    return locate


def _gather(s: Scalariser, node: Node, x: Array, indices: Array) -> Array:
    shape, params = node.outs[0].shape, node.params
    locate = _locator(s.b, x, indices, params["dimension_numbers"], shape, params["slice_sizes"])

    def element(position: Position) -> Value:
        source, inside = locate(position)
        if params["mode"] != GatherScatterMode.FILL_OR_DROP:
            return x.at(source)
        return s.b.op("select", inside, x.at(source), s.b.const(params["fill_value"], x.dtype))

    table = x if node.ins[0] in s.usage.sampled else reusable(x)
    return computed(s.b, shape, x.dtype, element, [table, reusable(indices)], cost=2)


def destination(s: Scalariser, node: Node) -> Destination:
    """Where a scatter or a dynamic_update_slice puts its update."""
    x = node.ins[0]
    if node.name == "dynamic_update_slice":
        target = _window(s.b, x.shape, node.ins[1].shape, [s[var] for var in node.ins[2:]])
        return lambda position: (target(position), s.b.true)
    shape = node.ins[2].shape
    window_axes, dropped, _, batched, _ = numbers = node.params["dimension_numbers"]
    extents = iter(shape[axis] for axis in window_axes)
    sizes = [1 if axis in dropped or axis in batched else next(extents) for axis in range(len(x.shape))]
    locate = _locator(s.b, x, reusable(s[node.ins[1]]), numbers, shape, sizes)
    if node.params["mode"] == GatherScatterMode.CLIP:
        return lambda position: (locate(position)[0], s.b.true)
    return locate


class Sparse(Formula):
    """Zeros with a few terms added. Adding it to an array updates that in place, as a gradient needs."""

    def __init__(
        self, b: Builder, shape: Shape, dtype: Any, terms: Sequence[tuple[Array, Destination]] = ()
    ) -> None:
        super().__init__(b, shape, dtype, self._element, [update for update, _ in terms])
        self.terms, self.cost = list(terms), 0

    def _element(self, position: Position) -> Value:
        return (
            self.b.load(self.memory(), flat(position, self.shape))
            if self.terms
            else self.b.const(0, self.dtype)
        )

    @property
    def is_open(self) -> bool:
        return self._memory is None

    def written(self) -> Value:
        if self._memory:
            return self._memory
        array = Formula(self.b, self.shape, self.dtype, lambda _: self.b.const(0, self.dtype)).written()
        for update, where in self.terms:
            array = _overwrite_memory(array, self.shape, update, where, "add")
        return array


def _add(s: Scalariser, node: Node, *operands: Array) -> Array:
    x, y = sorted(operands, key=lambda z: isinstance(z, Sparse) and z.is_open)
    if not (isinstance(y, Sparse) and y.is_open and x.shape == y.shape):
        return elementwise.RULES["add"](s, node, *operands)
    if isinstance(x, Sparse) and x.is_open:
        return Sparse(s.b, x.shape, x.dtype, x.terms + y.terms)
    for update, where in y.terms:
        x = overwrite(s, x, update, where, "add")
    return x


def _update(s: Scalariser, node: Node, x: Array, *others: Array) -> Array:
    is_slice = node.name == "dynamic_update_slice"
    update, operation = others[0 if is_slice else 1], node.name.partition("-")[2] or None
    if node.name == "scatter" and node.params["update_jaxpr"] is not None:
        raise Unsupported("'scatter' with a function of its own, from .at[].apply")
    adds = isinstance(x, Sparse) and x.is_open and (operation == "add" or (is_slice and not x.terms))
    if isinstance(x, Sparse) and adds and node.outs[0] in s.usage.added and update.size:
        return Sparse(s.b, x.shape, x.dtype, [*x.terms, (update, destination(s, node))])
    return overwrite(s, x, update, destination(s, node), operation)


def overwrite(
    s: Scalariser, x: Array, update: Array, where: Destination, operation: str | None = None
) -> Array:
    """`x` with each element of `update` written to its destination, or combined with it by `operation`."""
    b = s.b
    if not update.size:
        return x
    if _fits_registers(x, update) and (result := _overwrite_registers(x, update, where, operation)):
        return result
    return Stored(b, x.shape, _overwrite_memory(s.overwritable(x), x.shape, update, where, operation))


def _overwrite_memory(
    array: Value, shape: Shape, update: Array, where: Destination, operation: str | None
) -> Value:
    b = update.b

    def write(position: Position, array: Value) -> list[Value]:
        target, enabled = where(position)
        index, value = flat(target, shape), update.at(position)
        if operation:
            value = combine(b, operation, b.load(array, index), value)
        return [b.store(array, index, value, enabled)]

    return sweep(b, update.shape, [array], write, update.size if isinstance(update, Registers) else SMALL)[0]


def _fits_registers(x: Array, update: Array) -> bool:
    if isinstance(x, Stored):
        return x.size <= SMALL // 2
    return (isinstance(x, Registers) or (x.size <= REGISTERS and not x.reads)) and update.size <= REGISTERS


def _overwrite_registers(x: Array, update: Array, where: Destination, operation: str | None) -> Array | None:
    b = x.b
    result = Registers(b, x.shape, x.dtype, x.scalars())
    for position in positions(update.shape):
        target, enabled = where(position)
        choices = result.choices(target)
        if choices is None:
            return None
        value = update.at(position)
        for slot, chosen in choices:
            old = result.values[slot]
            new = combine(b, operation, old, value) if operation else value
            result.values[slot] = b.op("select", b.op("and", chosen, enabled), new, old)
    return result


RULES: dict[str, Callable[..., Any]] = {
    "add": _add,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update,
    "gather": _gather,
    **{f"scatter{kind}": _update for kind in ("", "-add", "-sub", "-mul", "-min", "-max")},
}
