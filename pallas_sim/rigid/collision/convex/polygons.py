"""Where two flat convex outlines overlap, and the four corners that stand for that.

A point is x and y in the plane of the base outline, and a height above it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.colliders.shapes import FAR
from pallas_sim.kernels import Index, choose, empty, loop, when

# Only a clear gain counts. Symmetric faces have several best corners, and swapping them would shake a stack.
_CLEAR = 1e-3


class Outline(NamedTuple):
    """Anticlockwise, with the first point again at the end. Two points are a lone edge."""

    size: Array
    points: Array  # (room + 1, 3)

    def edge(self, k: Index) -> tuple[Array, Array]:
        return self.points[k], self.points[k + 1]

    def inside(self, k: Index, point: Array, slack: Array) -> Array:
        """Positive if the point is on the inner side of an edge, or within about `slack` of it."""
        start, end = self.edge(k)
        side = end[:2] - start[:2]
        return _turn(side, point[:2] - start[:2]) + slack * jnp.sum(jnp.abs(side))


class Overlap(NamedTuple):
    size: Array
    points: Array  # (room, 3), on the upper outline
    # (room, 2) int32: the edges of the base and of the upper outline that cross there. A corner of one
    # outline has -1 for the other.
    edges: Array


def _turn(a: Array, b: Array) -> Array:
    return a[0] * b[1] - a[1] * b[0]


def overlap(base: Outline, upper: Outline, slope: Array, highest: Array, slack: Array) -> Overlap:
    """The corners no higher than `highest`. The upper outline rises by `slope` (2,) along x and y."""
    room = 2 * len(base.points)
    none = jnp.int32(-1)
    is_edge = upper.size == 2

    def add(found: Overlap, exists: Array, point: Array, of_base: Index, of_upper: Index) -> Overlap:
        # What does not count is replaced by the next point.
        return Overlap(
            size=jnp.minimum(found.size + (exists & (point[2] <= highest)), room - 1),
            points=found.points.at[found.size].set(point),
            edges=found.edges.at[found.size].set(jnp.stack([of_base, of_upper])),
        )

    def try_edge(k: Index, found: Overlap) -> Overlap:
        start, end = upper.edge(k)
        (enter, through), (leave, out) = _clipped(base, start, end, slack)
        side = end - start
        exists = enter < leave
        found = add(found, exists, start + enter * side, through, k)
        is_new = (leave - enter) * jnp.sum(jnp.abs(side)) > 4 * slack
        return add(found, exists & is_new & (is_edge | (out >= 0)), start + leave * side, out, k)

    def try_corner(k: Index, found: Overlap) -> Overlap:
        corner = base.points[k]
        anchor = upper.points[0]
        inside = loop(0, upper.size, lambda j, all: all & (upper.inside(j, corner, -slack / 2) > 0), ~is_edge)
        height = anchor[2] + jnp.sum(slope * (corner[:2] - anchor[:2]))
        return add(found, inside, jnp.append(corner[:2], height), k, none)

    found = Overlap(
        size=jnp.int32(0), points=empty((room, 3), slope.dtype), edges=empty((room, 2), jnp.int32)
    )
    found = loop(0, jnp.where(is_edge, 1, upper.size), try_edge, found)
    return loop(0, jnp.where(is_edge, 0, base.size), try_corner, found)


Limit = tuple[Array, Array]  # a fraction of a segment, and the edge that cuts it there or else -1


def _clipped(base: Outline, start: Array, end: Array, slack: Array) -> tuple[Limit, Limit]:
    """Where a segment enters and leaves. The slack keeps rounding from cutting edges that coincide."""

    def cut(k: Index, limits: tuple[Limit, Limit]) -> tuple[Limit, Limit]:
        enter, leave = limits
        before = base.inside(k, start, slack)
        after = base.inside(k, end, slack)
        crosses = (before < 0) != (after < 0)
        at = jnp.where(crosses, before / jnp.where(crosses, before - after, 1), 2)
        enter = choose((before < 0) & (at > enter[0]), (at, k), enter)
        return enter, choose((after < 0) & (at < leave[0]), (at, k), leave)

    whole = (jnp.zeros((), start.dtype), jnp.int32(-1)), (jnp.ones((), start.dtype), jnp.int32(-1))
    return loop(0, base.size, cut, whole)


class _Diagonal(NamedTuple):
    ends: Array  # (2,) int32
    span: Array  # (2,)


class _Extreme(NamedTuple):
    offset: Array  # to the left of a diagonal
    corner: Array
    point: Array


def _widest_across(found: Overlap, span: Array) -> _Diagonal:
    clear = _CLEAR * jnp.sum(span**2)

    def widen(k: Index, extremes: tuple[_Extreme, _Extreme]) -> tuple[_Extreme, _Extreme]:
        low, high = extremes
        point = found.points[k][:2]
        this = _Extreme(offset=_turn(span, point), corner=k, point=point)
        low = choose(this.offset < low.offset - clear, this, low)
        return low, choose(this.offset > high.offset + clear, this, high)

    far = _Extreme(offset=jnp.asarray(FAR, span.dtype), corner=jnp.int32(0), point=span)
    low, high = loop(0, found.size, widen, (far, far._replace(offset=-far.offset)))
    return _Diagonal(ends=jnp.stack([low.corner, high.corner]), span=high.point - low.point)


def four_corners(found: Overlap) -> Array:
    """(4,) int32: the corners of a largest quadrilateral. A corner that it lacks or repeats is -1.

    Each diagonal is made the widest across the other in turn, from a few starts.
    """
    Best = tuple[Array, Array]

    def turn(_: Index, pair: tuple[_Diagonal, _Diagonal]) -> tuple[_Diagonal, _Diagonal]:
        other = _widest_across(found, pair[1].span)
        return choose(other.ends[0] != other.ends[1], (pair[1], other), pair)  # a sliver has no clear width

    def from_start(k: Index, best: Best) -> Best:
        opposite = lax.rem(k + (found.size >> 1), found.size)
        start = _Diagonal(ends=jnp.stack([k, opposite]), span=(found.points[opposite] - found.points[k])[:2])
        pair = loop(0, 4, turn, (start, start))
        area = jnp.abs(_turn(pair[0].span, pair[1].span))
        corners = jnp.concatenate([pair[0].ends, pair[1].ends])
        return choose(area > best[0] * (1 + _CLEAR), (area, corners), best)

    def largest(corners: Array) -> Array:
        best = -jnp.ones((), found.points.dtype), corners
        a, b, c, d = loop(0, jnp.minimum(found.size, 6), from_start, best)[1]
        fresh = jnp.stack([jnp.bool(True), b != a, (c != a) & (c != b), (d != a) & (d != b) & (d != c)])
        return jnp.where(fresh, jnp.stack([a, b, c, d]), -1)

    first = jnp.arange(4, dtype=jnp.int32)
    return when(found.size > 4, largest, jnp.where(first < found.size, first, -1))
