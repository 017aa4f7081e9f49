"""The depth of two convex cores that overlap, by the expanding polytope algorithm.

The polytope starts as both sides of one triangle. Its faces have signed distances from the origin, so the
origin need not be inside at first, and shapes that line up exactly are no special case.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders.shapes import FAR
from pallas_sim.geometry.vectors import cross, dot, matvec, unit
from pallas_sim.kernels import Index, choose, empty, loop, loop_while, row, when, with_row
from pallas_sim.rigid.collision.convex.solids import Corner, Nearest, Solid, across, furthest

_CORNERS = 64
_FACES = 2 * _CORNERS
Triangle = tuple[Corner, Corner, Corner]


class _Polytope(NamedTuple):
    corners: Corner  # each field leads with (_CORNERS,)
    planes: Array  # (_FACES, 4): the outward normal and the distance, which is FAR in an empty slot
    faces: Array  # (_FACES, 3) int32, anticlockwise from outside
    ncorner: Array
    nface: Array

    def points(self, face: Array) -> Array:
        return jnp.stack([self.corners.point[k] for k in face])

    def with_face(self, slot: Index, face: Array) -> "_Polytope":
        p, q, r = self.points(face)
        normal, area = unit(cross(q - p, r - p))
        plane = jnp.append(normal, jnp.where(area > 0, dot(normal, p), FAR))
        return self._replace(planes=self.planes.at[slot].set(plane), faces=self.faces.at[slot].set(face))


def _widened(a: Solid, b: Solid, corners: Triangle, tolerance: Array) -> Triangle:
    """A proper triangle, from corners that may repeat or lie in a line."""

    def is_thin(carry: tuple[Array, Triangle]) -> Array:
        p, q, r = (corner.point for corner in carry[1])
        normal = cross(q - p, r - p)
        return (carry[0] < 5) & (dot(normal, normal) <= tolerance**2 * dot(q - p, q - p))

    def widen(carry: tuple[Array, Triangle]) -> tuple[Array, Triangle]:
        count, (p, q, _) = carry
        edge = q.point - p.point
        new = furthest(a, b, jnp.where(count & 1, -across(edge), across(edge)))
        return count + 1, (p, choose(dot(edge, edge) <= tolerance**2, new, q), new)

    return loop_while(is_thin, widen, (jnp.int32(0), corners))[1]


def _flat(triangle: Triangle) -> _Polytope:
    corners = Corner(*(empty((_CORNERS, *x.shape), x.dtype) for x in triangle[0]))
    for k, corner in enumerate(triangle):
        corners = with_row(corners, k, corner)
    planes = empty((_FACES, 4), corners.point.dtype)
    faces = empty((_FACES, 3), jnp.int32)
    polytope = _Polytope(
        corners=corners, planes=planes, faces=faces, ncorner=jnp.int32(3), nface=jnp.int32(2)
    )
    return loop(0, 2, lambda k, so_far: so_far.with_face(k, jnp.stack([k, 1 - k, jnp.int32(2)])), polytope)


def _sides(face: Array) -> list[tuple[Array, Array]]:
    return [(face[k], face[(k + 1) % 3]) for k in range(3)]


class _Hole(NamedTuple):
    """The faces that a new corner sees."""

    size: Array
    slots: Array  # (_FACES,) int32
    faces: Array  # (_FACES, 3) int32
    edges: Array  # (_CORNERS, _CORNERS / 32) int32: bit j of row i is set if one of them has the edge i, j


def _seen_from(polytope: _Polytope, point: Array, tolerance: Array) -> _Hole:
    def look(slot: Index, hole: _Hole) -> _Hole:
        def take(hole: _Hole) -> _Hole:
            face = polytope.faces[slot]
            edges = hole.edges
            for i, j in _sides(face):
                edges = edges.at[i, j >> 5].set(edges[i, j >> 5] | (1 << (j & 31)))
            return _Hole(
                size=hole.size + 1,
                slots=hole.slots.at[hole.size].set(slot),
                faces=hole.faces.at[hole.size].set(face),
                edges=edges,
            )

        plane = polytope.planes[slot]
        return when(dot(plane[:3], point) - plane[3] > tolerance, take, hole)

    edges = empty((_CORNERS, _CORNERS // 32), jnp.int32)
    edges = loop(0, polytope.ncorner, lambda k, edges: edges.at[k].set(0), edges)
    hole = _Hole(
        size=jnp.int32(0), slots=empty((_FACES,), jnp.int32), faces=empty((_FACES, 3), jnp.int32), edges=edges
    )
    return loop(0, polytope.nface, look, hole)


def _rim(hole: _Hole) -> tuple[Array, Array]:
    """How many edges only one face of the hole has, and those edges."""

    def visit(k: Index, rim: tuple[Array, Array]) -> tuple[Array, Array]:
        count, edges = rim
        for i, j in _sides(hole.faces[k]):
            edges = edges.at[count].set(jnp.stack([i, j]))  # which the next one replaces, unless it counts
            count = jnp.minimum(count + 1 - ((hole.edges[j, i >> 5] >> (i & 31)) & 1), _CORNERS - 1)
        return count, edges

    return loop(0, hole.size, visit, (jnp.int32(0), empty((_CORNERS, 2), jnp.int32)))


def _expanded(polytope: _Polytope, new: Corner, tolerance: Array) -> _Polytope:
    hole = _seen_from(polytope, new.point, tolerance)
    apex = polytope.ncorner
    end = polytope.nface
    count, edges = _rim(hole)

    def mend(k: Index, polytope: _Polytope) -> _Polytope:
        slot = jnp.where(k < hole.size, hole.slots[k], jnp.minimum(end + k - hole.size, _FACES - 1))
        # A slot that is left over gets a face with no area.
        return polytope.with_face(slot, jnp.append(jnp.where(k < count, edges[k], apex), apex))

    polytope = polytope._replace(corners=with_row(polytope.corners, apex, new), ncorner=apex + 1)
    polytope = loop(0, jnp.maximum(count, hole.size), mend, polytope)
    return polytope._replace(nface=jnp.minimum(end + jnp.maximum(count - hole.size, 0), _FACES))


class _Face(NamedTuple):
    plane: Array  # (4,)
    corners: Array  # (3,) int32


def _lowest(polytope: _Polytope) -> _Face:
    def lower(slot: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        height = polytope.planes[slot, 3]
        return choose(height < best[0], (height, slot), best)

    _, slot = loop(0, polytope.nface, lower, (jnp.asarray(FAR, polytope.planes.dtype), jnp.int32(0)))
    return _Face(plane=polytope.planes[slot], corners=polytope.faces[slot])


def _weights(points: Array, normal: Array) -> Array:
    """Of a triangle's corners, where the line through the origin along `normal` meets it."""
    p, q, r = points
    u, v = q - p, r - p
    lever = cross(normal, p)
    area = dot(normal, cross(u, v))
    s, t = jnp.stack([-dot(lever, v), dot(lever, u)]) / jnp.where(area > 0, area, 1)
    return jnp.where(area > 0, jnp.stack([1 - s - t, s, t]), -FAR)


def _witness(polytope: _Polytope, best: _Face, tolerance: Array) -> Nearest:
    """A flat side of A - B is several faces, equally far. The one under the origin has the contact."""
    normal = best.plane[:3]
    Choice = tuple[Array, Array]

    def consider(slot: Index, choice: Choice) -> Choice:
        def compare(choice: Choice) -> Choice:
            face = polytope.faces[slot]
            weights = _weights(polytope.points(face), normal)
            return choose(jnp.min(weights) > jnp.min(choice[0]), (weights, face), choice)

        return when(polytope.planes[slot, 3] <= best.plane[3] + 4 * tolerance, compare, choice)

    choice = _weights(polytope.points(best.corners), normal), best.corners
    weights, face = loop(0, jnp.where(jnp.min(choice[0]) < 0, polytope.nface, 0), consider, choice)
    weights = jnp.maximum(weights, 1e-12)
    p, q, r = (row(polytope.corners, k) for k in face)
    return Nearest(gap=-best.plane[3], normal=normal, corners=(p, q, r), weights=weights / jnp.sum(weights))


class _Search(NamedTuple):
    polytope: _Polytope
    going: Array
    height: Array  # of the lowest face so far, which the depth is not below
    best: _Face
    error: Array  # how far A - B reaches beyond the best face, which bounds its error


def penetration(a: Solid, b: Solid, corners: Triangle, tolerance: Array) -> Nearest:
    """The shortest way apart, from the corners at which `gjk.distance` found an overlap."""

    def step(search: _Search) -> _Search:
        polytope = search.polytope
        face = _lowest(polytope)
        normal = face.plane[:3]
        height = face.plane[3]
        # With the origin inside, the lowest face only rises, unless rounding has spoilt the polytope.
        spoilt = (search.height > tolerance) & (height < search.height - 4 * tolerance)
        new = furthest(a, b, normal)
        gain = dot(new.point, normal) - jnp.max(matvec(polytope.points(face.corners), normal))
        going = ~spoilt & (gain > tolerance) & (polytope.ncorner < _CORNERS)
        polytope = when(going, lambda polytope: _expanded(polytope, new, tolerance / 2), polytope)
        # A search that is cut short may end on a face that is far from the surface.
        best, error = choose(~spoilt & (gain < search.error), (face, gain), (search.best, search.error))
        return _Search(polytope=polytope, going=going, height=height, best=best, error=error)

    start = _Search(
        polytope=_flat(_widened(a, b, corners, tolerance)),
        going=jnp.bool(True),
        height=jnp.zeros_like(tolerance),
        best=_Face(plane=jnp.zeros(4, tolerance.dtype), corners=jnp.zeros(3, jnp.int32)),
        error=jnp.asarray(FAR, tolerance.dtype),
    )
    end = loop_while(lambda search: search.going, step, start)
    return _witness(end.polytope, end.best, tolerance)
