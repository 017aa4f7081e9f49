"""The colliders in which MJX departs from MuJoCo, for `pallas_sim.mjx`. Walking robots meet them all."""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders import boxes, shapes
from pallas_sim.geometry.colliders.shapes import Shape, Touch
from pallas_sim.geometry.vectors import dot
from pallas_sim.rigid.model.tables import BOX, CAPSULE, PLANE, SPHERE

_SKIN = 1e-3  # m: a corner that is this much shallower than the deepest makes no contact
_GUARD = 1e-6  # MJX adds this to each divisor, which shifts a contact along its capsule


def plane_box(plane: Shape, box: Shape) -> list[Touch]:
    touches = boxes.plane_box(plane, box)
    deepest = jnp.min(jnp.stack([touch.dist for touch in touches]))
    return [touch.only_if(touch.dist < deepest + _SKIN) for touch in touches]


def plane_capsule(plane: Shape, capsule: Shape) -> list[Touch]:
    """Friction follows the level part of the axis. If that is short, the contact gets the default frame."""
    level = capsule.axis - dot(capsule.axis, plane.axis) * plane.axis
    return [touch._replace(tangent=level) for touch in shapes.plane_capsule(plane, capsule)]


def _nearest(capsule: Shape, point: Array) -> Array:
    half = capsule.size[1]
    from_end = dot(point - capsule.pos, capsule.axis) + half
    fraction = jnp.clip(2 * half * from_end / (4 * half**2 + _GUARD), 0, 1)
    return capsule.pos + (2 * fraction - 1) * half * capsule.axis


def sphere_capsule(sphere: Shape, capsule: Shape) -> list[Touch]:
    return [shapes.balls(sphere, capsule, sphere.pos, _nearest(capsule, sphere.pos))]


def capsule_capsule(a: Shape, b: Shape) -> list[Touch]:
    """One contact, even if they are parallel: the lines' nearest points, of which one is then corrected."""
    offset, cosine = b.pos - a.pos, dot(a.axis, b.axis)
    s = (dot(offset, a.axis) - cosine * dot(offset, b.axis)) / (1 - cosine**2 + _GUARD)
    t = cosine * s - dot(offset, b.axis)
    on_a = a.pos + jnp.clip(s, -a.size[1], a.size[1]) * a.axis
    on_b = b.pos + jnp.clip(t, -b.size[1], b.size[1]) * b.axis
    other_a, other_b = _nearest(a, on_b), _nearest(b, on_a)
    moves_a = dot(on_b - other_a, on_b - other_a) < dot(other_b - on_a, other_b - on_a)
    return [shapes.balls(a, b, jnp.where(moves_a, other_a, on_a), jnp.where(moves_a, on_b, other_b))]


COLLIDERS = {
    (PLANE, BOX): plane_box,
    (PLANE, CAPSULE): plane_capsule,
    (SPHERE, CAPSULE): sphere_capsule,
    (CAPSULE, CAPSULE): capsule_capsule,
}
