"""Sweep and prune: grains sorted along one axis, each compared with those whose interval overlaps its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.kernels import inverse, lowest_in_block, row, tiled_loop
from pallas_sim.particles.model import periodic_box
from pallas_sim.particles.model.types import System
from pallas_sim.pytree import Struct, static


class Consider(NamedTuple):
    """What a search does with a candidate's slot, in two steps so that lanes can share the first."""

    load: Callable[[Array], Any]
    weigh: Callable[[Array, Any, Any, Any], Any]

    def __call__(self, j: Array, eligible: Any, found: Any) -> Any:
        return self.weigh(j, self.load(j), eligible, found)


class Sweep(Struct):
    x: Array  # (n,) each slot's coordinate along the axis, ascending, within one period
    period: Array  # () 0 if the axis is open
    tiled: bool = static()  # whether a block loads a tile of candidates at once, and passes them round

    def _image(self, j: Array) -> tuple[Array, Array]:
        """Positions -n..2n run through three periods. Returns the slot at one, and its coordinate there."""
        laps = jnp.where(j < 0, np.int32(-1), jnp.where(j < len(self.x), np.int32(0), np.int32(1)))
        slot = j - laps * len(self.x)
        return slot, row(self.x, slot) + laps * self.period

    def _first_beyond(self, x: Array, low: Array, high: Array) -> Array:
        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + ((high - low) >> 1)
            before = self._image(middle)[1] < x
            return jnp.where(before, jnp.minimum(middle + 1, high), low), jnp.where(before, high, middle)

        return lax.fori_loop(0, len(self.x).bit_length() + 1, halve, (low, high))[0]

    def visit(self, slot: Array, r: Array, reach: Array, consider: Consider, found: Any) -> Any:
        """Considers each grain within `reach` along the axis, once. A block's lanes sweep together."""
        count, x, wraps = np.int32(len(self.x)), row(self.x, slot), self.period > 0
        first = self._first_beyond(x - reach, jnp.where(wraps, slot + 1 - count, 0), slot)
        end = self._first_beyond(x + reach, slot + 1, jnp.where(wraps, first + count, count))

        def candidate(j: Array, found: Any) -> Any:
            return consider(self._image(j)[0], j >= first, found)

        def loaded(j: Array, other: Any, found: Any) -> Any:
            return consider.weigh(self._image(j)[0], other, j >= first, found)

        if self.tiled:
            return tiled_loop(first, end, lambda j: consider.load(self._image(j)[0]), loaded, found)
        return lax.fori_loop(lowest_in_block(first), end, candidate, found)


def prepare(r: Array, reach: Array, system: System) -> tuple[Array, Array, Sweep]:
    """The grains in order along the axis on which they spread most, its inverse, and the sweep."""
    axis = jnp.argmax(jnp.std(r, axis=0))
    period, x = periodic_box.period(system)[axis], r[:, axis] - system.box_anchor[axis]
    x = jnp.where(period > 0, x - period * jnp.floor(x / period), x)
    x, order = lax.sort_key_val(x, jnp.arange(len(r), dtype=jnp.int32))
    return order, inverse(order), Sweep(x, period, kernels.cooperates.value)
