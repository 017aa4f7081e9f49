"""The shortest path of a tendon past a sphere or an endless cylinder, in the geom's own frame.

The path is found in a plane: for a sphere that of its centre and the two ends, and for a cylinder the one
across its axis, along which the tendon then climbs at a constant pitch. In that plane, angles are taken about
the centre and count from the first end.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import TINY, cross, dot, ratio, root, sign, unit
from pallas_sim.kernels import loop_while, when

_MOST_ITERATIONS = 30  # an end that is 1e-12 radii from the surface takes 24


class Path(NamedTuple):
    length: Array
    leaving: Array  # (3,) its direction at the first end
    arriving: Array  # (3,) and at the second


class _Plane(NamedTuple):
    x: Array  # (3,) towards the first end
    y: Array  # (3,)

    def seen(self, point: Array) -> Array:
        return jnp.stack([dot(point, self.x), dot(point, self.y)])

    def at(self, angle: Array, radius: Array) -> Array:
        return radius * (jnp.cos(angle) * self.x + jnp.sin(angle) * self.y)


class _Arc(NamedTuple):
    """The part of the path that lies on the circle."""

    exists: Array
    first: Array  # the angles of its ends
    last: Array


def wrapped_path(
    start: Array, end: Array, radius: Array, is_sphere: Array, side: Array, has_side: Array | None
) -> Path:
    """The path passes on the side of the point `side`, or through the geom if that point is inside it.

    `has_side` is None in a model without such points.
    """
    plane = _plane(start, end, is_sphere)
    ends = plane.seen(start), plane.seen(end)
    distances = jnp.stack([unit(point)[1] for point in ends])
    is_outside = jnp.all(distances > radius) & (radius > TINY)
    sines = jnp.where(is_outside, ratio(radius, distances), 0.5)  # of half the angle that the circle fills
    winding = _angle(*ends)
    if has_side is not None:
        is_through = has_side & (dot(side, side) < radius**2)
        is_on_axis = ~is_sphere & (dot(side[:2], side[:2]) < TINY**2)
        beside = plane.seen(jnp.where(is_on_axis, jnp.array([1, 0, 0], side.dtype), side))
        by_side = _angle(ends[0], beside) + _angle(beside, ends[1])
        # The side only chooses the whole turns, so it gives no slope, however near to the axis it is.
        turns = jnp.floor(lax.stop_gradient(by_side - winding) / (2 * jnp.pi) + 0.5)
        winding += jnp.where(has_side & ~is_through, 2 * jnp.pi * turns, 0)
    arc = _around(sines, winding)
    if has_side is not None:
        arc = when(is_through, lambda arc: _through(sines, winding, ~arc.exists), arc)
    return _path(start, end, radius, plane, arc._replace(exists=arc.exists & is_outside))


def _plane(start: Array, end: Array, is_sphere: Array) -> _Plane:
    axis = jnp.array([0, 0, 1], start.dtype)
    x = unit(jnp.where(is_sphere, start, start * (1 - axis)))[0]
    normal = cross(start, end)
    # With a sphere's centre in line with the ends any plane would do. This is the one that MuJoCo takes.
    sizes = jnp.abs(x)
    second, third = (sizes[k] > jnp.maximum(sizes[0], sizes[3 - k]) for k in (1, 2))
    others = jnp.stack([second | third, ~second, ~third]).astype(x.dtype)
    noise = (4 * jnp.finfo(x.dtype).eps) ** 2 * dot(start, start) * dot(end, end)
    normal = jnp.where(dot(normal, normal) > noise, normal, cross(x, others))
    return _Plane(x=x, y=unit(cross(jnp.where(is_sphere, unit(normal)[0], axis), x))[0])


def _angle(a: Array, b: Array) -> Array:
    """From a to b, anticlockwise and the short way. It is zero, with a finite slope, if one has no length."""
    a, b = unit(a)[0], unit(b)[0]
    return jnp.arctan2(a[0] * b[1] - a[1] * b[0], dot(a, b))


def _around(sines: Array, winding: Array) -> _Arc:
    """Each end sees the circle up to its tangent. What is left of the winding lies on it."""
    first, last = jnp.arccos(sines)
    way = sign(winding)
    return _Arc(exists=abs(winding) > first + last, first=way * first, last=winding - way * last)


def _through(sines: Array, winding: Array, is_clear: Array) -> _Arc:
    """A tendon that would miss the circle is bent at one point of it, as a ray is by a mirror.

    With the angle of incidence i, each end is i - asin(sine sin i) from that point. Their sum is convex in i,
    so Newton's method falls to it from a right angle.
    """

    def spans(incidence: Array, sines: Array) -> Array:
        return incidence - jnp.arcsin(sines * jnp.sin(incidence))

    def excess(incidence: Array, sines: Array, winding: Array) -> Array:
        slopes = 1 - sines * jnp.cos(incidence) * lax.rsqrt(1 - (sines * jnp.sin(incidence)) ** 2)
        return jnp.where(is_clear, (jnp.sum(spans(incidence, sines)) - abs(winding)) / jnp.sum(slopes), 0)

    def improve(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        incidence, _, count = search
        step = excess(incidence, *lax.stop_gradient((sines, winding)))
        return incidence - step, step, count + 1

    tolerance = float(jnp.finfo(winding.dtype).eps) ** 0.5
    right_angle = jnp.full((), jnp.pi / 2, winding.dtype)
    incidence, _, _ = loop_while(
        lambda search: (search[1] > tolerance) & (search[2] < _MOST_ITERATIONS),
        improve,
        (right_angle, right_angle, jnp.int32(0)),
    )
    incidence -= excess(incidence, sines, winding)  # this last step gives the slope
    angle = sign(winding) * spans(incidence, sines)[0]
    return _Arc(exists=is_clear, first=angle, last=angle)


def _path(start: Array, end: Array, radius: Array, plane: _Plane, arc: _Arc) -> Path:
    normal = cross(plane.x, plane.y)
    rise = dot(end - start, normal)
    leaving, before = unit(plane.at(arc.first, radius) - (start - normal * dot(start, normal)))
    arriving, after = unit(end - normal * dot(end, normal) - plane.at(arc.last, radius))
    run = before + radius * abs(arc.last - arc.first) + after
    length = root(run**2 + rise**2)
    direction, span = unit(end - start)

    def climbing(level: Array) -> Array:
        return jnp.where(arc.exists, ratio(run * level + rise * normal, length), direction)

    return Path(
        length=jnp.where(arc.exists, length, span), leaving=climbing(leaving), arriving=climbing(arriving)
    )
