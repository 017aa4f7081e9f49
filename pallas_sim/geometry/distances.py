"""For each kind of surface, the normal towards a point and the distance, which is negative inside a solid."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import matvec, perpendicular, unit_or

Nearest = tuple[Array, Array]


def _plane(x: Array, axes: Array, size: None) -> Nearest:
    return axes[0], x @ axes[0]


def _around(x: Array, axes: Array) -> tuple[Array, Array, Array]:
    """The height along the first axis, and the direction and distance away from it."""
    height = x @ axes[0]
    return height, *unit_or(x - height * axes[0], axes[1])


def _tube(x: Array, axes: Array, size: Array) -> Nearest:
    (radius, side), (_, outwards, distance) = size, _around(x, axes)
    return side * outwards, side * (distance - radius)


def _from_box(x: Array, half: Array) -> Nearest:
    excess, sign = jnp.abs(x) - half, jnp.where(x < 0, -1, 1)
    nearest_face = (np.arange(len(x)) == jnp.argmax(excess)).astype(x.dtype)
    direction, outside = unit_or(jnp.where(excess > 0, excess, 0), nearest_face)
    return sign * direction, jnp.where(outside > 0, outside, excess @ nearest_face)


def _block(x: Array, axes: Array, size: Array) -> Nearest:
    normal, distance = _from_box(matvec(axes, x), size)
    return matvec(axes.T, normal), distance


def _rod(x: Array, axes: Array, size: Array) -> Nearest:
    height, outwards, radial = _around(x, axes)
    normal, distance = _from_box(jnp.stack([radial, height]), size)
    return normal[0] * outwards + normal[1] * axes[0], distance


def _band(x: Array, axes: Array, size: Array) -> Nearest:
    """One of the two segments that a cone has in the plane through its axis and the point."""
    length, first, second, side = size
    height, outwards, radial = _around(x, axes)
    if len(x) == 2:  # each segment keeps its side, and so its history
        outwards, radial = axes[1], x @ axes[1]
    here = jnp.stack([radial, height])

    def from_side(sign: int) -> tuple[Array, Array]:
        start = jnp.stack([sign * first, 0 * first])
        return from_segment(here - start, jnp.stack([sign * (second - first), length]))

    (normal, distance), (twin_normal, twin_distance) = from_side(1), from_side(-1)
    hidden = hides(twin_normal, twin_distance, normal, distance, 1e-3 * distance)
    hidden &= (twin_distance < distance) | ((twin_distance == distance) & (side < 0))
    # Far enough that nothing touches, and near enough that nothing overflows.
    return normal[0] * outwards + normal[1] * axes[0], jnp.where(
        hidden, 1e6 * (length + abs(first - second)), distance
    )


def from_segment(x: Array, edge: Array) -> Nearest:
    """From the segment that runs from the origin to `edge`."""
    along, length = unit_or(edge, 0)
    return unit_or(x - jnp.clip(x @ along, 0, length) * along, perpendicular(along))


def from_face(r: Array, corners: Array, slack: Array) -> tuple[Array, Array, Array]:
    """From a triangle, or a segment in 2D; and whether `r` is over its interior, widened by `slack`."""
    offsets, edges = r[None] - corners, jnp.roll(corners, -1, 0) - corners
    if len(r) == 2:
        along, length = unit_or(edges[0], 0)
        flat, place = perpendicular(along), offsets[0] @ along
        over = (length > 0) & (place >= -slack) & (place <= length + slack)
        normal, distance = from_segment(offsets[0], edges[0])
    else:
        alongs = [unit_or(edge, 0)[0] for edge in edges]
        cross = jnp.cross(alongs[0], alongs[1])
        flat, sine = unit_or(cross, 0)
        over = sine > 100 * np.finfo(r.dtype).eps
        normal, distance = from_segment(offsets[0], edges[0])
        for k, along in enumerate(alongs):
            over &= jnp.cross(along, offsets[k]) @ flat >= -slack
            if k:
                other_normal, other = from_segment(offsets[k], edges[k])
                normal, distance = (
                    jnp.where(other < distance, other_normal, normal),
                    jnp.minimum(other, distance),
                )
    height = offsets[0] @ flat
    # Beyond a sliver's sharp corner, its widened interior reaches much further than `slack`.
    over &= (distance - jnp.abs(height) <= 2 * slack) | _strictly_over(offsets, edges, flat)
    sign = jnp.where(height < 0, -1, 1)
    return jnp.where(over, sign * flat, normal), jnp.where(over, sign * height, distance), over


def _strictly_over(offsets: Array, edges: Array, flat: Array) -> Array:
    if len(flat) == 2:
        return jnp.ones((), bool)
    return jnp.stack([jnp.cross(edge, offset) @ flat > 0 for edge, offset in zip(edges, offsets)]).all()


def hides(normal: Array, distance: Array, other_normal: Array, other_distance: Array, slack: Array) -> Array:
    """Whether the other point of contact lies on or behind this one's tangent plane, and so is none."""
    return other_distance * (other_normal @ normal) >= distance - slack


NEAREST: dict[str, Any] = {"plane": _plane, "tube": _tube, "block": _block, "rod": _rod, "band": _band}
