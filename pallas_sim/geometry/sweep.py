"""Sweep and prune: items sorted along one axis, each compared with those whose interval overlaps its own.

Many items are sorted by XLA and then swept by a lane each. The few geoms of one environment are sorted and
swept inside its lane.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import dot
from pallas_sim.kernels import (
    choose,
    cooperates,
    inverse,
    loop,
    lowest_in_block,
    row,
    tiled_loop,
    when,
    with_row,
)
from pallas_sim.pytree import Struct, static

T = TypeVar("T")


class Consider(NamedTuple):
    """What a search does with a candidate's slot, in two steps so that lanes can share the first."""

    load: Callable[[Array], Any]
    weigh: Callable[[Array, Any, Any, Any], Any]

    def __call__(self, j: Array, eligible: Any, found: Any) -> Any:
        return self.weigh(j, self.load(j), eligible, found)


class Sweep(Struct):
    x: Array  # (n,) each slot's coordinate along the axis, ascending, within one period
    period: Array  # () 0 if the axis is open
    tiled: bool = static(default=False)  # whether a block loads a tile of candidates, and passes them round

    def _image(self, j: Array) -> tuple[Array, Array]:
        """Positions -n..2n run through three periods. Returns the slot at one, and its coordinate there."""
        laps = jnp.where(j < 0, np.int32(-1), jnp.where(j < len(self.x), np.int32(0), np.int32(1)))
        slot = j - laps * len(self.x)
        return slot, row(self.x, slot) + laps * self.period

    def first_beyond(self, x: Array, low: Array, high: Array) -> Array:
        """The first position from `low` whose coordinate is above x, or `high` if none before it is."""

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + ((high - low) >> 1)
            before = self._image(middle)[1] <= x
            return jnp.where(before, jnp.minimum(middle + 1, high), low), jnp.where(before, high, middle)

        return lax.fori_loop(0, len(self.x).bit_length() + 1, halve, (low, high))[0]

    def visit(self, slot: Array, r: Array, reach: Array, consider: Consider, found: T) -> T:
        """Considers each item within `reach` along the axis, once. A block's lanes sweep together."""
        count = np.int32(len(self.x))
        x = row(self.x, slot)
        wraps = self.period > 0
        first = self.first_beyond(x - reach, jnp.where(wraps, slot + 1 - count, 0), slot)
        end = self.first_beyond(x + reach, slot + 1, jnp.where(wraps, first + count, count))

        def candidate(j: Array, found: T) -> T:
            return consider(self._image(j)[0], j >= first, found)

        def loaded(j: Array, other: Any, found: T) -> T:
            return consider.weigh(self._image(j)[0], other, j >= first, found)

        if self.tiled:
            return tiled_loop(first, end, lambda j: consider.load(self._image(j)[0]), loaded, found)
        return lax.fori_loop(lowest_in_block(first), end, candidate, found)


def _widest_axis(points: Array) -> Array:
    return lax.argmax(jnp.var(points, axis=0), 0, np.int32)


def sorted_points(points: Array, anchor: Array, period: Array) -> tuple[Array, Array, Sweep]:
    """The points in order along the axis on which they spread most, that order's inverse, and the sweep."""
    axis = _widest_axis(points)
    period = period[axis]
    x = points[:, axis] - anchor[axis]
    x = jnp.where(period > 0, x - period * jnp.floor(x / period), x)
    x, order = lax.sort_key_val(x, jnp.arange(len(points), dtype=jnp.int32))
    return order, inverse(order), Sweep(x=x, period=period, tiled=cooperates.value)


def sorting_network(count: int) -> np.ndarray:
    """(n, 2): the comparisons of Batcher's merge exchange, as in Knuth's algorithm 5.2.2 M."""
    each = np.arange(count)
    steps = []
    powers = [1 << k for k in reversed(range((count - 1).bit_length()))]
    for p in powers:
        for distance, bit in [(p, 0), *((q - p, p) for q in powers if q > p)]:
            low = each[(each & p == bit) & (each + distance < count)]
            steps.append(np.column_stack([low, low + distance]))
    return np.concatenate(steps).astype(np.int32)


def _sorted_in_lane(keys: Array) -> tuple[Array, Array]:
    """The keys in order, and where each was. A network takes the same steps in every lane."""
    network = sorting_network(len(keys))

    def exchange(step: Array, entries: tuple[Array, Array]) -> tuple[Array, Array]:
        i, j = row(network, step)
        first, second = row(entries, i), row(entries, j)
        first, second = choose(second[0] < first[0], (second, first), (first, second))
        return with_row(with_row(entries, i, first), j, second)

    return loop(0, len(network), exchange, (keys, jnp.arange(len(keys), dtype=jnp.int32)))


def over_overlaps(centers: Array, radii: Array, visit: Callable[[Array, Array, T], T], carry: T) -> T:
    """Runs `carry = visit(i, j, carry)` once for each two of one item's spheres that overlap."""
    count = np.int32(len(centers))
    axis = _widest_axis(centers)
    starts, order = _sorted_in_lane(row(centers.T, axis) - radii)
    sweep = Sweep(x=starts, period=jnp.zeros((), starts.dtype))

    def gather(slot: Array, spheres: tuple[Array, Array]) -> tuple[Array, Array]:
        return with_row(spheres, slot, row((centers, radii), row(order, slot)))

    spheres = loop(
        0, count, gather, (lax.empty(centers.shape, centers.dtype), lax.empty(radii.shape, radii.dtype))
    )

    def from_slot(slot: Array, carry: T) -> T:
        center, radius = row(spheres, slot)

        def meet(other: Array, carry: T) -> T:
            other_center, other_radius = row(spheres, other)
            offset = other_center - center
            overlap = dot(offset, offset) <= (radius + other_radius) ** 2
            return when(overlap, lambda carry: visit(row(order, slot), row(order, other), carry), carry)

        end = sweep.first_beyond(row(center, axis) + radius, slot + 1, jnp.asarray(count))
        return loop(slot + 1, end, meet, carry)

    return loop(0, count - 1, from_slot, carry)
