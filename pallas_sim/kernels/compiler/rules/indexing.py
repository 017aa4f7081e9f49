"""Rules for reads and updates at computed positions. Out of range, reads clamp or fill and updates drop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jax.lax import GatherScatterMode

from pallas_sim.kernels.compiler.arrays import (
    REGISTERS,
    SMALL,
    Array,
    Position,
    Registers,
    Stored,
    computed,
    flat,
    positions,
    reusable,
    sweep,
)
from pallas_sim.kernels.compiler.builder import Builder
from pallas_sim.kernels.compiler.graph import Node
from pallas_sim.kernels.compiler.ir import Index, Value
from pallas_sim.kernels.compiler.rules.elementwise import combine
from pallas_sim.kernels.errors import Unsupported

if TYPE_CHECKING:
    from pallas_sim.kernels.compiler.scalarise import Scalariser

# From a position in the update to its position in the target, and whether it is written.
Destination = Callable[[Position], tuple[Position, Value]]


def _clamped(b: Builder, start: Value, last: int) -> tuple[Index, Value]:
    """`start` brought into 0..last, and whether it was there already."""
    clamped = b.clamp(start, 0, last)
    return b.index(clamped), b.true if clamped is start else b.op("eq", clamped, start)


def _window(
    b: Builder, x: Array, sizes: Sequence[int], starts: Sequence[Array]
) -> Callable[[Position], Position]:
    corner = [_clamped(b, start.at(()), n - size)[0] for start, n, size in zip(starts, x.shape, sizes)]
    return lambda position: tuple(start + i for start, i in zip(corner, position))


def _dynamic_slice(s: Scalariser, node: Node, x: Array, *starts: Array) -> Array:
    shape = node.outs[0].shape
    source = _window(s.b, x, shape, starts)
    return computed(s.b, shape, x.dtype, lambda position: x.at(source(position)), [x])


def _dynamic_update_slice(s: Scalariser, node: Node, x: Array, update: Array, *starts: Array) -> Array:
    target = _window(s.b, x, update.shape, starts)
    return overwrite(s, x, update, lambda position: (target(position), s.b.true))


def _locator(
    b: Builder,
    x: Array,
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

    return computed(s.b, shape, x.dtype, element, [reusable(x), reusable(indices)], cost=2)


def _scatter(s: Scalariser, node: Node, x: Array, indices: Array, update: Array) -> Array:
    operation = node.name.partition("-")[2] or None
    if operation is None and node.params["update_jaxpr"] is not None:
        raise Unsupported("'scatter' with a function of its own, from .at[].apply")
    window_axes, dropped, _, batched, _ = numbers = node.params["dimension_numbers"]
    extents = iter(update.shape[axis] for axis in window_axes)
    sizes = [1 if axis in dropped or axis in batched else next(extents) for axis in range(len(x.shape))]
    locate = _locator(s.b, x, reusable(indices), numbers, update.shape, sizes)
    if node.params["mode"] == GatherScatterMode.CLIP:
        return overwrite(s, x, update, lambda position: (locate(position)[0], s.b.true), operation)
    return overwrite(s, x, update, locate, operation)


def overwrite(
    s: Scalariser, x: Array, update: Array, where: Destination, operation: str | None = None
) -> Array:
    """`x` with each element of `update` written to its destination, or combined with it by `operation`."""
    b = s.b
    if not update.size:
        return x
    if _fits_registers(x, update) and (result := _overwrite_registers(x, update, where, operation)):
        return result

    def write(position: Position, array: Value) -> list[Value]:
        target, enabled = where(position)
        index, value = flat(target, x.shape), update.at(position)
        if operation:
            value = combine(b, operation, b.load(array, index), value)
        return [b.store(array, index, value, enabled)]

    unroll = update.size if isinstance(update, Registers) else SMALL
    return Stored(b, x.shape, sweep(b, update.shape, [s.overwritable(x)], write, unroll)[0])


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
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    **{f"scatter{kind}": _scatter for kind in ("", "-add", "-sub", "-mul", "-min", "-max")},
}
