"""Each grain's list of the geoms that it may touch, with what those contacts remember.

A list holds until the grains' own is rebuilt, or until a geom has moved by a share of a grain's size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.coupling.geoms import Geoms, nearest
from pallas_sim.coupling.grains.records import GrainContacts, Nearby
from pallas_sim.coupling.substeps import Placed
from pallas_sim.geometry.twofold import exactly
from pallas_sim.geometry.vectors import dot, vecmat
from pallas_sim.kernels import Packed, builtin_kernel, pack, ragged_loop, row, unpack, with_row
from pallas_sim.loops import rarely
from pallas_sim.particles.forces.grains import Grain, Stored
from pallas_sim.particles.integrate.slots import Work
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant

_LEEWAY = 0.5  # of the largest grain's reach: how far a geom may move before the lists are made again


class Lists(NamedTuple):
    nearby: Packed  # by slot
    slot: Array  # (n,) of each row, when they were made
    geoms: Placed  # likewise
    needed: Array  # () the most geoms that any grain has been near


class _Search(NamedTuple):
    geoms: Geoms
    placed: Placed
    box: PeriodicBox
    margin: Array  # () by which a grain and a geom can come closer while the lists hold


def no_geoms(grains: int, room: int, history: int | None, dtype: np.dtype) -> Nearby:
    return Nearby(
        count=jnp.zeros(grains, jnp.int32),
        index=jnp.zeros((grains, room), jnp.int32),
        history=None if history is None else jnp.zeros((grains, room, history), dtype),
    )


def _near_geoms(own: Grain, room: int, search: _Search) -> tuple[Array, Array]:
    """Their numbers, and how many there are, which may exceed the room."""
    geoms, placed, box = search.geoms, search.placed, search.box
    within = own.reach + search.margin + box.rough_error(own.r)

    def consider(k: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        index, count = found
        offset = box.rough_offset(own.r, row(placed.center.high, k))

        def measured() -> tuple[Array, Array]:
            is_near = nearest(geoms, k, vecmat(offset, row(placed.axes, k)), within).distance < within
            return lax.cond(is_near, lambda: (with_row(index, count, k), count + 1), lambda: found)

        may_be_near = dot(offset, offset) < (row(geoms.radius, k) + within) ** 2
        return lax.cond(may_be_near & own.is_present, measured, lambda: found)

    none: Any = jnp.zeros(room, jnp.int32), np.int32(0)
    return lax.fori_loop(np.int32(0), np.int32(len(geoms)), consider, none)


def _listed(source: Array, own: Stored, old: Nearby, search: _Search) -> tuple[Nearby, Array]:
    """The list of the grain whose old one is `old[source]`. A geom that stays on it keeps its history."""
    room = old.index.shape[1]
    index, needed = _near_geoms(lax.stop_gradient(own.grain), room, search)
    nearby = Nearby(count=jnp.minimum(needed, room), index=index, history=None)
    if old.history is None:
        return nearby, needed
    none = jnp.zeros(old.history.shape[1:], old.history.dtype)

    def carried_over() -> Array:
        before = row(old, source)

        def place(k: Array, history: Array) -> Array:
            is_same = (index == row(before.index, k))[:, None]
            return jnp.where(is_same, row(before.history, k)[None], history)

        return ragged_loop(before.count, room, place, none)

    return nearby.replace(history=lax.cond(needed > 0, carried_over, lambda: none)), needed


_list = builtin_kernel(_listed, (0, 0, None, None), out_layout=("blocks", "batch_first"))


def _leeway(now: Instant) -> Array:
    assert now.sizes is not None
    return _LEEWAY * now.sizes.reach


@jax.jit
def _relisted(lists: Lists, work: Work, now: Instant, geoms: Geoms, placed: Placed) -> Lists:
    known = work.neighbors
    # Until its own list is rebuilt, a grain stays within half a skin of one point.
    search = _Search(geoms=geoms, placed=placed, box=now.box, margin=jnp.abs(known.skin) + _leeway(now))
    search = lax.stop_gradient(search)
    nearby, needed = _list(lists.slot[known.order], work.grains, lists.nearby, search)
    needed = jnp.maximum(lists.needed, jnp.where(known.skin < 0, 0, needed.max()))
    return Lists(nearby=nearby, slot=known.slot, geoms=search.placed, needed=needed)


def entered(memory: GrainContacts) -> Lists:
    """Lists that must be `updated` before they are used."""
    rows = jnp.arange(len(memory.nearby.count), dtype=jnp.int32)
    far = jnp.full((len(memory.wrench), 3, 3), 1e12, memory.wrench.dtype)
    nowhere = Placed(center=exactly(far[:, 0]), axes=far, velocity=jnp.zeros_like(memory.wrench))
    return Lists(nearby=pack(memory.nearby, "blocks"), slot=rows, geoms=nowhere, needed=memory.needed)


def left(lists: Lists) -> Nearby:
    """By row."""
    return jax.tree.map(lambda x: x[lists.slot], unpack(lists.nearby))


def updated(lists: Lists, work: Work, now: Instant, geoms: Geoms, placed: Placed, is_sorted: Array) -> Lists:
    """Made again if the grains' order is new, or if a geom may now touch one that does not list it."""
    then, present = lax.stop_gradient((lists.geoms, placed))
    shift = jnp.linalg.norm((present.center - then.center).high, axis=1)
    turn = jnp.linalg.norm(present.axes - then.axes, axis=(1, 2)) * 0.5**0.5
    holds = (shift + geoms.radius * turn <= _leeway(now)).all() & ~is_sorted
    if now.box.deforms:  # and carries the grains along, while their own list holds
        return _relisted(lists, work, now, geoms, placed)
    return rarely(~holds, _relisted, lists, work, now, geoms, placed)
