"""Building the neighbour list with any of the searches, and carrying contact history over to it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import Packed, builtin_kernel, pack, unpack
from pallas_sim.kernels.lanes import ragged_loop
from pallas_sim.particles import cells, geometry, sweep
from pallas_sim.particles.forces import Grain, row, with_row
from pallas_sim.particles.types import Anchor, Links, Neighbors, System
from pallas_sim.pytree import Struct, static

SKIN = 0.15  # of the mean diameter, unless the system sets one
_FEW = 100  # grains: up to so many, "auto" compares all pairs


class _AllPairs(Struct):
    count: int = static()

    def visit(self, slot: Array, r: Array, reach: Array, consider: Callable[..., Any], found: Any) -> Any:
        return lax.fori_loop(0, self.count, lambda j, found: consider(jnp.int32(j), True, found), found)


def _all_pairs(r: Array, reach: Array, system: System) -> tuple[Array, Array, _AllPairs]:
    slots = jnp.arange(len(r), dtype=jnp.int32)
    return slots, slots, _AllPairs(len(r))


# Each gives a new order of the grains, its inverse, and something that can `visit` a grain's candidates.
SEARCHES = {"sap": sweep.prepare, "cells": cells.prepare, "all_pairs": _all_pairs}


class _Ball(Struct):
    """A grain as the search sees it: one record of four numbers in 3D."""

    r: Array
    signed_rad: Array  # negative if frozen


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def empty(r: Array, capacity: int, walls: int, history: bool) -> Neighbors:
    """A list that the first step will build."""
    (count, dim), slots = r.shape, jnp.arange(len(r), dtype=jnp.int32)
    histories = (jnp.zeros((count, size, dim), r.dtype) if history else None for size in (capacity, walls))
    links = Links(jnp.zeros_like(slots), jnp.zeros((count, capacity), jnp.int32), *histories)
    anchors = Anchor(jnp.zeros_like(r), jnp.zeros(count, r.dtype), jnp.zeros(count, r.dtype))
    period, skin = jnp.zeros(dim, r.dtype), jnp.asarray(-1, r.dtype)
    return Neighbors(slots, slots, pack(links, "blocks"), pack(anchors, "blocks"), period, skin, jnp.int32(0))


def has_strayed(grain: Grain, anchor: Anchor, skin: Array, system: System) -> Array:
    """Whether a grain may now touch one that is not on its list."""
    moved = geometry.rij(grain.r, anchor.r, system)
    allowed = skin / 2 - jnp.abs(grain.rad - anchor.rad)
    return (
        (allowed < 0)
        | (moved @ moved > allowed * allowed)
        | ((grain.inverse_mass == 0) != (anchor.frozen > 0))
    )


def _reordered(source: Array, grains: Grain) -> tuple[Grain, _Ball, Anchor]:
    grain = row(grains, source)
    frozen = grain.inverse_mass == 0
    ball = _Ball(grain.r, jnp.where(frozen, -grain.rad, grain.rad))
    return grain, ball, Anchor(grain.r, grain.rad, frozen.astype(grain.rad.dtype))


def _search(
    capacity: int, slot: Array, own: _Ball, balls: _Ball, search: Any, largest: Array, system: System
) -> Any:
    """The slots of a grain's neighbours, and their number, which may exceed the capacity."""
    assert system.skin is not None
    margin = jnp.abs(own.signed_rad) + system.skin

    def consider(j: Array, eligible: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        (index, count), other = found, row(balls, j)
        offset, reach = geometry.rij(own.r, other.r, system), margin + jnp.abs(other.signed_rad)
        near = (
            eligible
            & (offset @ offset < reach * reach)
            & (j != slot)
            & ((own.signed_rad > 0) | (other.signed_rad > 0))
        )
        return lax.cond(near, lambda: (with_row(index, count, j), count + 1), lambda: found)

    return search.visit(
        slot, own.r, margin + largest, consider, (jnp.zeros(capacity, jnp.int32), np.int32(0))
    )


def _relinked(source: Array, index: Array, count: Array, old: Links, rank: Array) -> Links:
    """The links of the grain that was in slot `source`. A neighbour that it had then keeps its history."""
    count = jnp.minimum(count, len(index))
    if old.history is None:
        return Links(count, index, None, None)
    own = row(old, source)

    def carry_over(m: Array, history: Array) -> Array:
        neighbor, remembered = row(rank, row(own.index, m)), row(own.history, m)

        def place(k: Array, history: Array) -> Array:
            return with_row(history, k, jnp.where(row(index, k) == neighbor, remembered, row(history, k)))

        return ragged_loop(count, len(index), place, history)

    history = ragged_loop(own.count, len(index), carry_over, jnp.zeros_like(own.history))
    return Links(count, index, history, own.wall_history)


def _linked(capacity: int, slot: Array, source: Array, own: _Ball, shared: Any) -> tuple[Links, Array]:
    balls, search, largest, system, old, rank = shared
    index, count = _search(capacity, slot, own, balls, search, largest, system)
    return _relinked(source, index, count, old, rank), count


_reorder = builtin_kernel(_reordered, (0, None), out_layout=("records", "records", "blocks"))
_link = builtin_kernel(_linked, (None, 0, 0, 0, None), out_layout=("blocks", "batch_first"))


@jax.jit
def rebuild(grains: Packed, old: Neighbors, system: System) -> tuple[Packed, Neighbors]:
    """The grains in new slots, and their list."""
    plain = lax.stop_gradient(unpack(grains))
    skin = lax.stop_gradient(2 * SKIN * plain.rad.mean() if system.skin is None else system.skin)
    system, largest = lax.stop_gradient(system.replace(skin=skin)), plain.rad.max()
    name = system.search if system.search != "auto" else "cells" if grains.count > _FEW else "all_pairs"
    source, rank, search = SEARCHES[name](plain.r, 2 * largest + skin, system)
    grains, *fixed = _reorder(source, grains)
    balls, anchors = lax.stop_gradient(fixed)
    slots = jnp.arange(grains.count, dtype=jnp.int32)
    links, counts = _link(
        old.capacity, slots, source, balls, (balls, search, largest, system, old.links, rank)
    )
    needed = jnp.maximum(old.needed, counts.max())
    return grains, Neighbors(
        old.order[source], rank[old.slot], links, anchors, geometry.period(system), skin, needed
    )
