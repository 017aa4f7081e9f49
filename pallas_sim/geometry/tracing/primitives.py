"""Where a ray meets a shape, in the shape's frame. Distances are in multiples of the ray's direction."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders.boxes import largest
from pallas_sim.geometry.vectors import TINY, cross, dot, perpendicular, sign, unit, unit_or
from pallas_sim.kernels import Index, choose, rounded_mul

# The kinds of shape. Those from PLANE to MESH have MuJoCo's numbers, and BALLS is a cloud of spheres.
NOTHING, PLANE, HFIELD, SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH, BALLS = range(-1, 9)
SOLIDS = (SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX)

MISS = 1e18
Span = tuple[Array, Array]  # where the ray enters and leaves a convex shape


class Crossing(NamedTuple):
    distance: Array
    part: Array  # () int32, of a mesh, a cloud or a height field


def nearer(crossing: Crossing, part: Index, distance: Array, meets: Array | bool = True) -> Crossing:
    own = Crossing(distance=distance, part=jnp.asarray(part, jnp.int32))
    return choose(meets & (distance < crossing.distance), own, crossing)


def through_ball(start: Array, way: Array) -> Span:
    """The unit ball, in any number of dimensions."""
    slowness = 1 / jnp.maximum(dot(way, way), TINY)
    middle = -dot(start, way) * slowness
    room = 1 - dot(start + middle * way, start + middle * way)
    half = jnp.sqrt(jnp.where(room > 0, room, 1) * slowness)
    return jnp.where(room > 0, middle - half, MISS), jnp.where(room > 0, middle + half, -MISS)


def through_ellipsoid(radii: Array, start: Array, way: Array) -> Span:
    scale = 1 / jnp.where(radii > 0, radii, 1)
    enter, leave = through_ball(start * scale, way * scale)
    return jnp.where(jnp.all(radii > 0), enter, MISS), leave


def through_box(size: Array, start: Array, way: Array) -> Span:
    """A ray that runs within a face counts as inside."""
    pace, ahead = 1 / jnp.maximum(jnp.abs(way), 1e-12), sign(way) * start
    stays = (jnp.abs(way) <= 1e-12) & (jnp.abs(start) <= size)
    enter, leave = (
        jnp.where(stays, -MISS, (-size - ahead) * pace),
        jnp.where(stays, MISS, (size - ahead) * pace),
    )
    return jnp.max(enter), jnp.min(leave)


def through_both(a: Span, b: Span) -> Span:
    enter, leave = jnp.maximum(a[0], b[0]), jnp.minimum(a[1], b[1])
    return jnp.where(enter <= leave, enter, MISS), jnp.where(enter <= leave, leave, -MISS)


def through_cylinder(size: Array, start: Array, way: Array) -> Span:
    return through_both(
        through_ellipsoid(size[0], start[:2], way[:2]), through_box(size[1:2], start[2:], way[2:])
    )


def through_capsule(size: Array, start: Array, way: Array) -> Span:
    lift = jnp.array([0, 0, 1], size.dtype) * size[1]
    ends = [through_ellipsoid(size[0], start + end, way) for end in (-lift, lift)]
    enters, leaves = zip(*ends, through_cylinder(size, start, way))
    return jnp.stack(enters).min(), jnp.stack(leaves).max()


def through_solid(kind: int, size: Array, start: Array, way: Array) -> Span:
    if kind == SPHERE:
        return through_ellipsoid(size[0], start, way)
    through = {
        CAPSULE: through_capsule,
        ELLIPSOID: through_ellipsoid,
        CYLINDER: through_cylinder,
        BOX: through_box,
    }
    return through[kind](size, start, way)


def first_crossing(span: Span, is_one_sided: Array | bool = False) -> Array:
    """From inside that is where the ray leaves, unless the shape is seen only from outside."""
    enter, leave = span
    is_missed = ~(enter <= leave) | (leave < 0) | (is_one_sided & (enter < 0))
    return jnp.where(is_missed, MISS, jnp.where(enter >= 0, enter, leave))


def to_solid(kind: Index, size: Array, start: Array, way: Array, kinds: tuple[int, ...] = SOLIDS) -> Array:
    """For a shape that is one of `kinds`, without a branch."""
    span = through_solid(kinds[0], size, start, way)
    for other in kinds[1:]:
        span = choose(kind == other, through_solid(other, size, start, way), span)
    return first_crossing(span)


def to_plane(size: Array, start: Array, way: Array) -> Array:
    """Only from the front, and only the part that is drawn."""
    descends = way[2] < -TINY
    distance = -start[2] / jnp.where(descends, way[2], -1)
    within = jnp.all((size[:2] <= 0) | (jnp.abs(start[:2] + distance * way[:2]) <= size[:2]))
    return jnp.where(descends & within & (distance >= 0), distance, MISS)


def face_normal(size: Array, point: Array) -> Array:
    """Of the face of a box on which a point lies."""
    return sign(point) * largest(abs(point) - size)


def solid_normal(kind: Index, size: Array, point: Array) -> Array:
    """Outwards, and of any length."""
    up = jnp.array([0, 0, 1], size.dtype)
    on_axis = up * jnp.where(kind == CYLINDER, point[2], jnp.clip(point[2], -size[1], size[1]))
    normal = jnp.where((kind == CAPSULE) | (kind == CYLINDER), point - on_axis, point)
    on_cap = (kind == CYLINDER) & (abs(point[2]) - size[1] > unit(point[:2])[1] - size[0])
    normal = jnp.where(on_cap, up * sign(point[2]), normal)
    normal = jnp.where(kind == ELLIPSOID, point / jnp.where(size > TINY, size, 1) ** 2, normal)
    return jnp.where(kind == BOX, face_normal(size, point), normal)


class RayFrame(NamedTuple):
    """Coordinates in which a ray is the z axis, and z is the distance along it."""

    start: Array
    axes: tuple[Array, Array, Array]

    @staticmethod
    def along(start: Array, way: Array) -> "RayFrame":
        ahead, length = unit_or(way, 0)
        across = perpendicular(ahead)
        return RayFrame(start=start, axes=(across, cross(ahead, across), ahead / length))

    def to_triangle(self, corners: Array, is_one_sided: Array | bool = False) -> tuple[Array, Array]:
        """The distance, and whether the ray meets the triangle there.

        No ray slips between two triangles: both see a common edge at the same place, and find exactly
        opposite areas for it, since the products are rounded before they are subtracted.
        """
        a, b, c = ([dot(corner - self.start, axis) for axis in self.axes] for corner in corners)
        u, v, w = (rounded_mul(p[0], q[1]) - rounded_mul(p[1], q[0]) for p, q in ((b, c), (c, a), (a, b)))
        is_front = (u <= 0) & (v <= 0) & (w <= 0)
        is_back = (u >= 0) & (v >= 0) & (w >= 0)
        distance = (u * a[2] + v * b[2] + w * c[2]) / (u + v + w)
        is_seen = is_front | (is_back & jnp.logical_not(is_one_sided))
        return distance, is_seen & (distance >= 0)  # seen edge on, it is 0 / 0


def on_triangle(corners: Array, start: Array, way: Array) -> tuple[Array, Array]:
    """The distance to its plane, and its normal, whose length is twice its area."""
    a, b, c = corners
    normal = cross(b - a, c - a)
    closing = dot(normal, way)
    return dot(normal, a - start) / jnp.where(closing * closing > 0, closing, 1), normal
