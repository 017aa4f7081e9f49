"""Finds the contacts of one environment, and lists them without gaps.

A pair that survives the broad phase gets a bounding-sphere test of a few instructions. Only pairs that pass
it in some environment of the block reach a collider, and only contacts that exist take a slot.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.rigid import box_box, boxes, broad_phase, shapes
from pallas_sim.rigid.kinematics import Poses, geom_frame, geom_frames
from pallas_sim.rigid.loops import Array, Index, choose, get, put_all, when
from pallas_sim.rigid.shapes import Shape, Touch
from pallas_sim.rigid.spatial import TINY, cross, dot, unit
from pallas_sim.rigid.system import BOX, CAPSULE, PLANE, SPHERE, System, Table, Topology

# For each pair of shapes: the collider, and the most contacts that it can make.
COLLIDERS = {
    (PLANE, SPHERE): (shapes.plane_sphere, 1),
    (PLANE, CAPSULE): (shapes.plane_capsule, 2),
    (PLANE, BOX): (boxes.plane_box, 4),
    (SPHERE, SPHERE): (shapes.sphere_sphere, 1),
    (SPHERE, CAPSULE): (shapes.sphere_capsule, 1),
    (SPHERE, BOX): (boxes.sphere_box, 1),
    (CAPSULE, CAPSULE): (shapes.capsule_capsule, 2),
    (CAPSULE, BOX): (boxes.capsule_box, 2),
    (BOX, BOX): (box_box.box_box, 8),
}
# Contacts per moving geom in a dense pile, with some to spare.
_USUAL_CONTACTS = {PLANE: 0, SPHERE: 5, CAPSULE: 3, BOX: 12}


class Found(NamedTuple):
    """Contacts in the order found. Slots past `total` are not set."""

    total: Array  # () int32; above the capacity, contacts were dropped
    pair: Array  # (capacity,) int32, a row of `pair_table`
    candidate: Array  # (capacity,) int32, which of its collider's results
    touch: Touch  # each field leads with (capacity,)

    @property
    def kept(self) -> Array:
        return jnp.minimum(self.total, len(self.pair))


def pair_table(tree: Topology) -> np.ndarray:
    return np.concatenate([np.zeros((0, 3), np.int32), *(pairs.table for pairs in tree.pairs)])


def default_capacity(tree: Topology) -> int:
    possible = sum(len(pairs.table) * COLLIDERS[pairs.shapes][1] for pairs in tree.pairs)
    geoms = np.unique(pair_table(tree)[:, :2])
    moving = geoms[tree.body_lastdof[tree.geom_bodyid[geoms]] >= 0]
    return max(1, min(possible, max(32, sum(_USUAL_CONTACTS[shape] for shape in tree.geom_type[moving]))))


def pair_margin(system: System, a: Index, b: Index, explicit: Index, name: str) -> Array:
    """The "margin" or the "gap" of a pair."""
    if system.topology.override and name == "margin":
        return system.opt.o_margin
    of_geoms, of_pairs = getattr(system, f"geom_{name}"), getattr(system, f"pair_{name}")
    summed = get(of_geoms, a) + get(of_geoms, b)
    return (
        jnp.where(explicit >= 0, get(of_pairs, jnp.maximum(explicit, 0)), summed) if len(of_pairs) else summed
    )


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


def contact_frame(touch: Touch) -> Array:
    """(3, 3): the normal and the two friction directions, chosen as MuJoCo does."""
    normal, (x, y, z) = touch.normal, jnp.eye(3, dtype=touch.normal.dtype)
    hint = jnp.where(jnp.abs(normal[1]) < 0.5, y, z)
    if touch.tangent is not None:
        hint = jnp.where(dot(touch.tangent, touch.tangent) < 0.25, hint, touch.tangent)
    second = cross(normal, hint)
    for fallback in (x, y):  # for a capsule that stands on end
        upright = dot(second, second) < max(TINY**2, (8 * float(jnp.finfo(normal.dtype).eps)) ** 2)
        second = jnp.where(upright, cross(normal, fallback), second)
    first = unit(cross(second, normal))[0]
    return jnp.stack([normal, first, cross(normal, first)])
