"""For each kind of surface, the normal towards a point and the distance, which is negative inside a solid.

A surface may be many thousand times larger than the distance that is wanted, so lengths are `Twofold`. Given
without their low parts, they yield a quick estimate.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry import twofold, vectors
from pallas_sim.geometry.twofold import Twofold, cross, dot, stack, unit_or, where
from pallas_sim.geometry.vectors import perpendicular, ratio, sign, vecmat


class Nearest(NamedTuple):
    normal: Array  # (d,) from the nearest point of the surface
    distance: Twofold


# In the five functions of `NEAREST`, x is measured from the surface's own point, and `axes` are unit vectors.


def _plane(x: Twofold, axes: Twofold, size: Twofold) -> Nearest:
    """It lies `size[0]` behind its point."""
    return Nearest(axes.high[0], dot(x, axes[0]) + size[0])


def _around(x: Twofold, axes: Twofold) -> tuple[Twofold, Array, Twofold]:
    """The height along the first axis, and the direction and distance away from it."""
    height = dot(x, axes[0])
    outwards, radial = unit_or(x - height * axes[0], axes.high[1])
    return height, outwards, radial


def _tube(x: Twofold, axes: Twofold, size: Twofold) -> Nearest:
    radius, side = size  # the side is 1 for points outside, and -1 for points inside
    _, outwards, radial = _around(x, axes)
    return Nearest(side.high * outwards, (radial - radius).scaled(side.high))


def _from_box(x: Twofold, half: Twofold) -> Nearest:
    excess = abs(x) - half
    is_nearest_face = np.arange(len(x.high)) == jnp.argmax(excess.high)
    beyond = jax.tree.map(lambda part: jnp.where(excess.high > 0, part, 0), excess)
    direction, outside = unit_or(beyond, is_nearest_face.astype(x.high.dtype))
    inside = jax.tree.map(lambda part: jnp.where(is_nearest_face, part, 0).sum(), excess)
    return Nearest(sign(x.high) * direction, where(outside.high > 0, outside, inside))


def _block(x: Twofold, axes: Twofold, size: Twofold) -> Nearest:
    normal, distance = _from_box(stack([dot(x, axis) for axis in axes]), size)
    return Nearest(vecmat(normal, axes.high), distance)


def _rod(x: Twofold, axes: Twofold, size: Twofold) -> Nearest:
    height, outwards, radial = _around(x, axes)
    normal, distance = _from_box(stack([radial, height]), size)
    return Nearest(normal[0] * outwards + normal[1] * axes.high[0], distance)


def _band(x: Twofold, axes: Twofold, size: Twofold) -> Nearest:
    """One of the two segments that a cone has in the plane through its axis and the point."""
    length, first, second, side = size
    height, outwards, radial = _around(x, axes)
    if len(x.high) == 2:  # each segment keeps its side, and so its history
        outwards, radial = axes.high[1], dot(x, axes[1])

    def from_side(flip: int) -> Nearest:
        edge = stack([(second - first).scaled(flip), length])
        offset = _beside_segment(stack([radial - first.scaled(flip), height]), edge)
        return Nearest(*unit_or(offset, _across(edge)))

    own, twin = from_side(1), from_side(-1)
    near, twin_near = own.distance.high, twin.distance.high
    hidden = hides(twin.normal, twin_near, own.normal, near, 1e-3 * near)
    hidden &= (twin_near < near) | ((twin_near == near) & (side.high < 0))
    far = (length + abs(first - second)).scaled(2.0**20)  # nothing touches there, and nothing overflows
    normal = own.normal[0] * outwards + own.normal[1] * axes.high[0]
    return Nearest(normal, where(hidden, far, own.distance))


NEAREST: dict[str, Callable[[Twofold, Twofold, Twofold], Nearest]] = {
    "plane": _plane,
    "tube": _tube,
    "block": _block,
    "rod": _rod,
    "band": _band,
}


def _along(edge: Twofold) -> Array:
    return vectors.unit_or(edge.high, 0)[0]


def _across(edge: Twofold) -> Array:
    return perpendicular(_along(edge))


def _beside_segment(x: Twofold, edge: Twofold) -> Twofold:
    """To x from the nearest point of the segment that runs from the origin to `edge`."""
    along, length = vectors.unit_or(edge.high, 0)
    share = jnp.clip(ratio(x.high @ along, length), 0, 1)
    offset = x - share * edge
    if offset.low is None:
        return offset
    # The share was rounded, which misplaces the point along a long edge.
    miss = jnp.clip(offset.high @ along, -share * length, (1 - share) * length)
    return offset - jax.lax.stop_gradient(miss) * along


def from_face(r: Twofold, corners: Twofold, slack: Array | float = 0.0) -> tuple[Nearest, Array]:
    """From a triangle, or a segment in 2D; and whether `r` is over its interior, widened by `slack`."""
    offsets = r[None] - corners
    edges = jax.tree.map(lambda part: jnp.roll(part, -1, 0), corners) - corners
    if len(r.high) == 2:
        beside = _beside_segment(offsets[0], edges[0])
        over = edges.high[0].any() & (jnp.abs(beside.high @ _along(edges[0])) <= slack)
        normal, distance = unit_or(beside, _across(edges[0]))
        flat = _across(edges[0]) * sign(beside.high @ _across(edges[0]))
        return Nearest(jnp.where(over, flat, normal), distance), over

    besides = [_beside_segment(offset, edge) for offset, edge in zip(offsets, edges)]
    to_rim = besides[0]
    for other in besides[1:]:
        to_rim = where(other.high @ other.high < to_rim.high @ to_rim.high, other, to_rim)
    rim = Nearest(*unit_or(to_rim, _across(edges[0])))

    # Edges of about unit length keep the square of a small face's area from underflowing.
    first, second = (edge * ratio(1, vectors.unit_or(edge.high, 0)[1]) for edge in (edges[0], edges[1]))
    upwards = cross(first, second)
    flat, sine = vectors.unit_or(upwards.high, 0)
    height = dot(offsets[0], twofold.unit(upwards))
    inwards = jnp.stack([jnp.cross(_along(edge), beside.high) @ flat for edge, beside in zip(edges, besides)])
    over = (sine > 100 * np.finfo(sine.dtype).eps) & (inwards >= -slack).all()
    # Beyond a sliver's sharp corner, its widened interior reaches much further than `slack`.
    over &= (inwards > 0).all() | (rim.distance.high - jnp.abs(height.high) <= 2 * slack)
    normal = jnp.where(over, sign(height.high) * flat, rim.normal)
    return Nearest(normal, where(over, abs(height), rim.distance)), over


def hides(normal: Array, distance: Array, other_normal: Array, other_distance: Array, slack: Array) -> Array:
    """Whether the other point of contact lies on or behind this one's tangent plane, and so is none."""
    return other_distance * (other_normal @ normal) >= distance - slack
