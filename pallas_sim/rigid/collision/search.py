"""Finds the contacts of one environment, and lists them without gaps.

A pair that survives the broad phase gets a bounding-sphere test of a few instructions. Only pairs that pass
it in some environment of the block reach a collider, and only contacts that exist take a slot.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.rigid.collision import broad_phase
from pallas_sim.rigid.collision.pairs import COLLIDERS, pair_margin, pair_table
from pallas_sim.rigid.collision.shapes import Shape, Touch
from pallas_sim.rigid.kinematics import Poses, geom_frame, geom_frames
from pallas_sim.rigid.loops import Array, Index, choose, get, put_all, when
from pallas_sim.rigid.spatial import dot
from pallas_sim.rigid.system import System
from pallas_sim.rigid.tables import PLANE, Table


class Found(NamedTuple):
    """Contacts in the order found. Slots past `total` are not set."""

    total: Array  # () int32; above the capacity, contacts were dropped
    pair: Array  # (capacity,) int32, a row of `pair_table`
    candidate: Array  # (capacity,) int32, which of its collider's results
    touch: Touch  # each field leads with (capacity,)

    @property
    def kept(self) -> Array:
        return jnp.minimum(self.total, len(self.pair))


def collide(system: System, poses: Poses, capacity: int) -> Found:
    tree, dtype = system.topology, poses.xpos.dtype
    slots = Touch(lax.empty((capacity,), dtype), *(lax.empty((capacity, 3), dtype) for _ in range(3)))
    found = Found(jnp.int32(0), lax.empty((capacity,), jnp.int32), lax.empty((capacity,), jnp.int32), slots)
    if not tree.pairs:
        return found
    xpos, xmat = geom_frames(system, poses, np.unique(pair_table(tree)[:, :2]))
    plans = [broad_phase.make_plan(tree, pairs.table) for pairs in tree.pairs]
    radii, bounds = broad_phase.bounding_radii(system), broad_phase.make_bounds(system, xpos, plans)

    def shape(geom: Index) -> Shape:
        return Shape(get(xpos, geom), get(xmat, geom), get(system.geom_size, geom))

    def test(kind: tuple[int, int], numbered: Table, k: Index, found: Found) -> Found:
        pair, a, b, explicit = get(numbered, k)
        margin = pair_margin(system, a, b, explicit, "margin") + pair_margin(system, a, b, explicit, "gap")
        reach, offset = get(radii, a) + get(radii, b) + margin, get(xpos, b) - get(xpos, a)
        near = dot(offset, shape(a).axis) <= reach if kind[0] == PLANE else dot(offset, offset) <= reach**2

        def narrow(found: Found) -> Found:
            for k, touch in enumerate(_candidates(kind, shape(a), shape(b))):
                found = when(touch.dist <= margin, functools.partial(_append, (pair, k, touch)), found)
            return found

        return when(near, narrow, found)

    start = 0
    for (kind, table), plan in zip(tree.pairs, plans):
        numbered = np.column_stack([np.arange(start, start + len(table), dtype=np.int32), table])[plan.rows]
        found = broad_phase.over_candidates(plan, bounds, functools.partial(test, kind, numbered), found)
        start += len(table)
    return found


def _candidates(kind: tuple[int, int], a: Shape, b: Shape) -> list[Touch]:
    touches = COLLIDERS[kind][0](a, b)
    return [t._replace(tangent=jnp.zeros_like(t.normal)) if t.tangent is None else t for t in touches]


def _append(entry: tuple[Index, int, Touch], found: Found) -> Found:
    # When the list is full the last slot is overwritten, and the count goes on.
    slot = jnp.minimum(found.total, len(found.pair) - 1)
    return Found(found.total + 1, *put_all(found[1:], entry, slot))


def touch_again(system: System, poses: Poses, found: Found, slot: Index) -> Touch:
    """One contact, computed anew without the search, for its derivative."""
    tree, pair = system.topology, get(found.pair, slot)

    def pick(kind: tuple[int, int], candidate: Index, a: Shape, b: Shape) -> Touch:
        chosen, *others = _candidates(kind, a, b)
        for k, touch in enumerate(others, 1):
            chosen = choose(candidate == k, touch, chosen)
        return chosen

    geoms = get(pair_table(tree), pair)[:2]
    both = [Shape(*geom_frame(system, poses, geom), get(system.geom_size, geom)) for geom in geoms]
    kinds = np.repeat(np.arange(len(tree.pairs), dtype=np.int32), [len(pairs.table) for pairs in tree.pairs])
    picks = [functools.partial(pick, kind) for kind, _ in tree.pairs]
    return lax.switch(get(kinds, pair), picks, get(found.candidate, slot), *both)
