"""Where a ray meets a shape, in the shape's frame. Distances are in multiples of the ray's direction."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.box_tree import box_tree
from pallas_sim.geometry.colliders.shapes import Shape
from pallas_sim.geometry.vectors import TINY, cross, dot, sign, vecmat
from pallas_sim.kernels import Index, choose, row

MISS = 1e18
Span = tuple[Array, Array]  # where the ray enters and leaves a convex shape


class Hit(NamedTuple):
    distance: Array
    part: Array  # () int32, of a mesh or a height field


def seen_from(shape: Shape, start: Array, way: Array) -> tuple[Array, Array]:
    return vecmat(start - shape.pos, shape.mat), vecmat(way, shape.mat)


def through_ball(start: Array, way: Array) -> Span:
    """The unit ball, in any number of dimensions."""
    speed = jnp.maximum(dot(way, way), TINY)
    middle = -dot(start, way) / speed
    room = 1 - dot(start + middle * way, start + middle * way)
    half = jnp.sqrt(jnp.where(room > 0, room, 1) / speed)
    return jnp.where(room > 0, middle - half, MISS), jnp.where(room > 0, middle + half, -MISS)


def through_box(size: Array, start: Array, way: Array) -> Span:
    pace = 1 / jnp.maximum(jnp.abs(way), 1e-12)
    return jnp.max((-size - sign(way) * start) * pace), jnp.min((size - sign(way) * start) * pace)


def through_both(a: Span, b: Span) -> Span:
    enter, leave = jnp.maximum(a[0], b[0]), jnp.minimum(a[1], b[1])
    return jnp.where(enter <= leave, enter, MISS), jnp.where(enter <= leave, leave, -MISS)


def first_crossing(span: Span) -> Array:
    enter, leave = span
    return jnp.where((enter > leave) | (leave < 0), MISS, jnp.where(enter >= 0, enter, leave))


def to_plane(size: Array, start: Array, way: Array) -> Array:
    """Only from the front, and only the part that is drawn."""
    descends = way[2] < -TINY
    distance = -start[2] / jnp.where(descends, way[2], -1)
    within = jnp.all((size[:2] <= 0) | (jnp.abs(start[:2] + distance * way[:2]) <= size[:2]))
    return jnp.where(descends & within & (distance >= 0), distance, MISS)


def to_triangle(corners: Array, start: Array, way: Array) -> tuple[Array, Array]:
    """The distance to its plane, and whether the ray meets the triangle there."""
    a, b, c = corners - start[None]
    normal = cross(b - a, c - a)
    closing = dot(normal, way)
    crosses = jnp.abs(closing) > TINY
    distance = dot(normal, a) / jnp.where(crosses, closing, 1)
    sides = jnp.stack([dot(cross(p, q - p), way) for p, q in ((a, b), (b, c), (c, a))]) * sign(closing)
    is_inside = jnp.all(sides >= -64 * jnp.finfo(way.dtype).eps * jnp.abs(closing))
    return distance, crosses & (distance >= 0) & is_inside


def nearer(hit: Hit, part: Index, distance: Array, meets: Array | bool) -> Hit:
    own = Hit(distance=distance, part=jnp.asarray(part, jnp.int32))
    return choose(meets & (distance < hit.distance), own, hit)


def to_mesh(triangles: np.ndarray, first: Index, stop: Index, start: Array, way: Array, hit: Hit) -> Hit:
    """The nearer of `hit` and the triangles from `first` up to `stop`, which lie within the unit cube."""

    def is_crossed(lower: Array, upper: Array, hit: Hit) -> Array:
        # A flat box has no thickness, and rounding must not let a ray slip past it.
        enter, leave = through_box((upper - lower) / 2 + 1e-4, start - (lower + upper) / 2, way)
        return (enter <= leave) & (leave >= 0) & (enter < hit.distance)

    def try_triangle(part: Index, hit: Hit) -> Hit:
        return nearer(hit, part, *to_triangle(row(triangles, part), start, way))

    return box_tree(triangles).walk(first, stop, is_crossed, try_triangle, hit)
