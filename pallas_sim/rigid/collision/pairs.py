"""The pairs of geoms that may touch: their colliders, their margins and the frames of their contacts."""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders import box_box, boxes, cylinders, shapes
from pallas_sim.geometry.colliders.shapes import Touch
from pallas_sim.geometry.vectors import TINY, cross, dot, unit
from pallas_sim.rigid.model.records import GeomPair
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID, PLANE, SPHERE, Pairs

# The collider of each pair of shapes that has a closed form.
COLLIDERS = {
    (PLANE, SPHERE): shapes.plane_sphere,
    (PLANE, CAPSULE): shapes.plane_capsule,
    (PLANE, ELLIPSOID): cylinders.plane_ellipsoid,
    (PLANE, CYLINDER): cylinders.plane_cylinder,
    (PLANE, BOX): boxes.plane_box,
    (SPHERE, SPHERE): shapes.sphere_sphere,
    (SPHERE, CAPSULE): shapes.sphere_capsule,
    (SPHERE, CYLINDER): cylinders.sphere_cylinder,
    (SPHERE, BOX): boxes.sphere_box,
    (CAPSULE, CAPSULE): shapes.capsule_capsule,
    (CAPSULE, BOX): boxes.capsule_box,
    (BOX, BOX): box_box.box_box,
}


def is_general(pairs: Pairs) -> bool:
    """Whether they go to the general collider."""
    return pairs.is_searched or (pairs.shapes not in COLLIDERS and pairs.shapes[0] != PLANE)


def pair_margin(system: System, pair: GeomPair) -> Array:
    if system.topology.override:
        return system.opt.o_margin
    return _of_pair(system.geom_margin, system.pair_margin, pair)


def pair_gap(system: System, pair: GeomPair) -> Array:
    return _of_pair(system.geom_gap, system.pair_gap, pair)


def _of_pair(of_geoms: Array, of_explicit: Array, pair: GeomPair) -> Array:
    """An explicit pair's own value, or else the sum of the two geoms'."""
    summed = of_geoms[pair.geom1] + of_geoms[pair.geom2]
    if not len(of_explicit):
        return summed
    return jnp.where(pair.explicit >= 0, of_explicit[jnp.maximum(pair.explicit, 0)], summed)


def contact_frame(touch: Touch) -> Array:
    """(3, 3): the normal and the two friction directions, chosen as MuJoCo does."""
    normal = touch.normal
    x, y, z = jnp.eye(3, dtype=normal.dtype)
    hint = jnp.where(jnp.abs(normal[1]) < 0.5, y, z)
    if touch.tangent is not None:
        hint = jnp.where(dot(touch.tangent, touch.tangent) < 0.25, hint, touch.tangent)
    second = cross(normal, hint)
    for fallback in (x, y):  # for a capsule that stands on end
        upright = dot(second, second) < max(TINY**2, (8 * float(jnp.finfo(normal.dtype).eps)) ** 2)
        second = jnp.where(upright, cross(normal, fallback), second)
    first = unit(cross(second, normal))[0]
    return jnp.stack([normal, first, cross(normal, first)])
