"""Contact geometry of a box with a plane, a sphere or a capsule, for one pair.

A choice among a box's axes is a one-hot vector, not an index, so that every environment runs the same code.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.colliders.shapes import FAR, Segments, Shape, Touch, plane_ball
from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, sign, unit, vecmat
from pallas_sim.kernels import choose, over


def largest(values: Array) -> Array:
    """The one-hot vector of the first largest of three values."""
    x, y, z = values
    first = (x >= y) & (x >= z)
    second = ~first & (y >= z)
    return jnp.stack([first, second, ~first & ~second]).astype(values.dtype)


def next_axis(one_hot: Array) -> Array:
    x, y, z = one_hot
    return jnp.stack([z, x, y])


def to_world(box: Shape, touch: Touch) -> Touch:
    return Touch(
        dist=touch.dist, pos=box.pos + matvec(box.mat, touch.pos), normal=matvec(box.mat, touch.normal)
    )


def plane_box(plane: Shape, box: Shape) -> list[Touch]:
    """The lower end of each of the four diagonals."""
    touches = []
    for x, y in itertools.product((-1, 1), repeat=2):
        arm = matvec(box.mat, box.size * jnp.array([x, y, 1], box.size.dtype))
        touches.append(plane_ball(plane, box.pos - sign(dot(arm, plane.axis)) * arm, 0.0))
    return touches


def _ball_box(center: Array, radius: Array, size: Array) -> Touch:
    """In the box's frame. A centre inside the box leaves through the nearest face."""
    direction, gap = unit(jnp.clip(center, -size, size) - center)
    clearance = jnp.abs(center) - size
    face = largest(clearance)
    inside = gap <= TINY
    normal = jnp.where(inside, face * sign(-center), direction)
    gap = jnp.where(inside, dot(face, clearance), gap)
    return Touch(dist=gap - radius, pos=center + normal * (radius + gap) / 2, normal=normal)


def sphere_box(sphere: Shape, box: Shape) -> list[Touch]:
    return [to_world(box, _ball_box(vecmat(sphere.pos - box.pos, box.mat), sphere.size[0], box.size))]


class _Core(NamedTuple):
    """A capsule's centre line, in the box's frame."""

    center: Array
    axis: Array
    half: Array


class _Nearest(NamedTuple):
    square: Array  # of the distance
    along: Array  # on the capsule's core, from its centre
    point: Array  # (3,) on the box
    free: Array  # (3,) 1 for the axes along which that feature extends: two for a face, none for a corner


def capsule_box(capsule: Shape, box: Shape) -> list[Touch]:
    """A contact at the nearest point, and another at the far end of the stretch that lies over the box."""
    radius = capsule.size[0]
    core = _Core(
        center=vecmat(capsule.pos - box.pos, box.mat),
        axis=vecmat(capsule.axis, box.mat),
        half=capsule.size[1],
    )
    # A core that cuts the box has no nearest point, so it is lifted clear and the lift is taken back after.
    depth, way_out = _core_depth(core, box.size)
    lift = jnp.where(depth > 0, depth + radius, 0)
    core = core._replace(center=core.center + lift * way_out)
    nearest = _nearest_feature(core, box.size)
    second, has_second = _second_point(core, box.size, nearest)

    def touch(along: Array) -> Touch:
        lifted = _ball_box(core.center + along * core.axis, radius, box.size)
        return to_world(box, lifted._replace(dist=lifted.dist - lift, pos=lifted.pos - way_out * lift / 2))

    return [touch(nearest.along), touch(second).only_if(has_second)]


def _core_depth(core: _Core, size: Array) -> tuple[Array, Array]:
    """The separating axis test of a segment and a box: the least overlap, and its direction."""
    axes = list(jnp.eye(3, dtype=size.dtype))
    best = jnp.asarray(FAR, size.dtype), axes[0]
    for direction, length in [(axis, 1.0) for axis in axes] + [unit(cross(axis, core.axis)) for axis in axes]:
        height = dot(direction, core.center)
        depth = (
            dot(size, jnp.abs(direction)) + core.half * jnp.abs(dot(direction, core.axis)) - jnp.abs(height)
        )
        best = choose((length >= TINY) & (depth < best[0]), (depth, sign(height) * direction), best)
    return best


# The middle of each edge of the unit box, by corner and then by axis.
_EDGES = np.array(
    [
        [0 if k == axis else 2 * (corner >> k & 1) - 1 for k in range(3)]
        for corner, axis in itertools.product(range(8), range(3))
        if not corner >> axis & 1
    ]
)


def _nearest_feature(core: _Core, size: Array) -> _Nearest:
    """Among equally near features an end over a face wins, so that a capsule lying flat rests on its ends."""
    dtype = size.dtype
    rounding = 8 * jnp.finfo(size.dtype).eps
    best = _Nearest(square=jnp.asarray(FAR, dtype), along=core.half, point=size, free=jnp.zeros_like(size))
    for along in (-core.half, core.half):
        end = core.center + along * core.axis
        point = jnp.clip(end, -size, size)
        free = (jnp.abs(end) <= size).astype(dtype)
        found = _Nearest(square=dot(end - point, end - point), along=along, point=point, free=free)
        best = choose((jnp.sum(free) >= 2) & (found.square < best.square), found, best)

    def try_edge(signs: Array, best: _Nearest) -> _Nearest:
        axis = 1 - jnp.abs(signs)
        segments = Segments(
            offset=core.center - signs * size,
            axis_a=axis,
            axis_b=core.axis,
            half_a=dot(axis, size),
            half_b=core.half,
        )
        crossing, parallel = segments.crossing(float(rounding) ** 2)
        s, along = segments.settle(crossing)
        gap = core.center + along * core.axis - signs * size - s * axis
        # MuJoCo also counts the edge's corner as the feature if the two lines cross beyond that corner.
        half = segments.half_a
        s = jnp.where((jnp.abs(s) < half) & (jnp.abs(crossing) > half), sign(crossing) * half, s)
        found = _Nearest(
            square=dot(gap, gap),
            along=along,
            point=signs * size + s * axis,
            free=jnp.where(jnp.abs(s) < half, axis, 0),
        )
        return choose(~parallel & (found.square < best.square * (1 - rounding) - TINY), found, best)

    return over(_EDGES.astype(dtype), try_edge, best)


def _second_point(core: _Core, size: Array, nearest: _Nearest) -> tuple[Array, Array]:
    """Walks along the core from the nearest point, over a face or an edge, until either runs out."""
    slope = jnp.abs(core.axis)
    bound = 1 - nearest.free
    inward = jnp.where((core.axis > 0) != (nearest.point > 0), bound, 0)  # where going forward enters the box
    entering = jnp.sum(inward)
    extent = jnp.sum(nearest.free)

    # Each case gives whether to walk forward, the axes that limit the walk, and whether there is a walk.
    from_face = nearest.along < 0, nearest.free, extent == 2
    a = next_axis(nearest.free)
    across = jnp.where(dot(a, slope) > dot(next_axis(a), slope), a, next_axis(a))
    from_edge = dot(across, inward) > 0, across + nearest.free, entering == 1
    odd = jnp.where(entering == 1, inward, 1 - inward)
    by_edge = dot(odd, slope) ** 2 > 0.5
    from_corner = (
        by_edge == (entering == 1),
        jnp.where(by_edge, odd, 1 - odd),
        (entering == 1) | (entering == 2),
    )
    forward, limits, exists = choose(extent >= 2, from_face, choose(extent == 1, from_edge, from_corner))

    way = jnp.where(forward, 1, -1).astype(size.dtype)
    room = (size - way * sign(core.axis) * nearest.point) / jnp.maximum(slope, TINY)
    length = jnp.minimum(core.half - way * nearest.along, jnp.min(jnp.where(limits > 0, room, FAR)))
    return nearest.along + way * length, exists
