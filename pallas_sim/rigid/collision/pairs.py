"""The pairs of geoms that may touch: their colliders, their margins and the frames of their contacts."""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders import box_box, boxes, cylinders, shapes
from pallas_sim.geometry.colliders.shapes import Touch
from pallas_sim.geometry.vectors import TINY, cross, dot, unit
from pallas_sim.kernels import Index, get
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID, PLANE, SPHERE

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


def is_general(kind: tuple[int, int]) -> bool:
    """Whether a pair of shapes goes to the general collider."""
    return kind not in COLLIDERS and kind[0] != PLANE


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
