"""The pairs of geoms that may touch: their colliders, their margins and the frames of their contacts."""

import jax.numpy as jnp
import numpy as np

from pallas_sim.rigid.collision import box_box, boxes, cylinders, shapes
from pallas_sim.rigid.collision.shapes import Touch
from pallas_sim.rigid.loops import Array, Index, get
from pallas_sim.rigid.spatial import TINY, cross, dot, unit
from pallas_sim.rigid.system import System, Topology
from pallas_sim.rigid.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID, HFIELD, MESH, PLANE, SPHERE

# For each pair of shapes that has a closed form: the collider, and the most contacts that it can make.
COLLIDERS = {
    (PLANE, SPHERE): (shapes.plane_sphere, 1),
    (PLANE, CAPSULE): (shapes.plane_capsule, 2),
    (PLANE, ELLIPSOID): (cylinders.plane_ellipsoid, 1),
    (PLANE, CYLINDER): (cylinders.plane_cylinder, 4),
    (PLANE, BOX): (boxes.plane_box, 4),
    (SPHERE, SPHERE): (shapes.sphere_sphere, 1),
    (SPHERE, CAPSULE): (shapes.sphere_capsule, 1),
    (SPHERE, CYLINDER): (cylinders.sphere_cylinder, 1),
    (SPHERE, BOX): (boxes.sphere_box, 1),
    (CAPSULE, CAPSULE): (shapes.capsule_capsule, 2),
    (CAPSULE, BOX): (boxes.capsule_box, 2),
    (BOX, BOX): (box_box.box_box, 8),
}
# Contacts per moving geom in a dense pile, with some to spare.
_USUAL_CONTACTS = {PLANE: 0, HFIELD: 0, SPHERE: 5, CAPSULE: 3, ELLIPSOID: 5, CYLINDER: 8, BOX: 12, MESH: 8}
MOST_ON_TERRAIN = 50  # contacts of one geom with a height field, as in MuJoCo


def is_general(kind: tuple[int, int]) -> bool:
    """Whether a pair of shapes goes to the general collider."""
    return kind not in COLLIDERS and kind[0] != PLANE


def _most_contacts(kind: tuple[int, int]) -> int:
    if kind in COLLIDERS:
        return COLLIDERS[kind][1]
    if kind[0] == HFIELD:
        return MOST_ON_TERRAIN
    return 1 if SPHERE in kind or ELLIPSOID in kind else 2 if CAPSULE in kind else 4


def pair_table(tree: Topology) -> np.ndarray:
    return np.concatenate([np.zeros((0, 3), np.int32), *(pairs.table for pairs in tree.pairs)])


def default_capacity(tree: Topology) -> int:
    possible = sum(len(pairs.table) * _most_contacts(pairs.shapes) for pairs in tree.pairs)
    geoms = np.unique(pair_table(tree)[:, :2])
    moving = geoms[tree.body_lastdof[tree.geom_bodyid[geoms]] >= 0]
    usual = max(32, sum(_USUAL_CONTACTS[shape] for shape in tree.geom_type[moving]))
    # A flat side that rests on a height field has contacts at every seam.
    flat = sum(
        len(x.table) for x in tree.pairs if x.shapes[0] == HFIELD and x.shapes[1] not in (SPHERE, ELLIPSOID)
    )
    return max(1, min(possible, usual + MOST_ON_TERRAIN * min(flat, 3)))


def pair_margin(system: System, a: Index, b: Index, explicit: Index, name: str) -> Array:
    """The "margin" or the "gap" of a pair."""
    if system.topology.override and name == "margin":
        return system.opt.o_margin
    of_geoms, of_pairs = getattr(system, f"geom_{name}"), getattr(system, f"pair_{name}")
    summed = get(of_geoms, a) + get(of_geoms, b)
    return (
        jnp.where(explicit >= 0, get(of_pairs, jnp.maximum(explicit, 0)), summed) if len(of_pairs) else summed
    )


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
