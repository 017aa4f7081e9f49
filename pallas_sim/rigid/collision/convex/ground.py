"""A height field as prisms, one under each triangle, and what to do about the walls between them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders.shapes import Shape, Touch
from pallas_sim.geometry.vectors import cross, dot, matvec, unit, vecmat
from pallas_sim.kernels import Index, choose, indexed, over, when
from pallas_sim.rigid.collision.convex.solids import Corner, Nearest, Placement, Solid, support
from pallas_sim.rigid.collision.terrain import Terrain
from pallas_sim.rigid.model.tables import PRISM_VERTEX, table

_EDGES = table([[0, 1, 2], [1, 2, 0], [2, 0, 1]])  # of a triangle: the opposite corner, and the two ends
_LEAN = 1e-3  # angles and fractions of a cell below this count as none
# These two are MuJoCo's, as found from its contacts of spheres on random ground.
_LEVEL = 4.472e-3  # a valley that bends by less is level ground, and a normal that leans by less is upright
_GRAZING = 7  # a contact is spare if the geom lies this many times deeper under the plane of the top
AS_FOUND, ONTO_TOP, SPARE = range(3)


class Footprint(NamedTuple):
    """The cells under a geom."""

    first: Array  # (2,) int32
    cells: Array  # (2,) int32, along x and y; zero if the geom is clear of the field
    bottom: Array  # () the geom's lowest height

    def part(self, terrain: Terrain, k: Index) -> Array:
        width = jnp.maximum(self.cells[0], 1)
        row = (k >> 1) // width
        return terrain.part(self.first + jnp.stack([(k >> 1) - row * width, row]), k & 1)


def footprint(terrain: Terrain, field: Shape, solid: Solid, margin: Array) -> Footprint:
    center = vecmat(solid.place.origin - field.pos, field.mat)
    half = jnp.stack([jnp.sum(jnp.abs(vecmat(axis, solid.place.axes))) for axis in field.mat.T])
    low, high = center - half - solid.radius - margin, center + half + solid.radius + margin
    over = jnp.all(low <= terrain.size[:3]) & jnp.all(high >= -jnp.append(terrain.size[:2], terrain.size[3]))
    first = terrain.cell_at(low)
    return Footprint(first=first, cells=jnp.where(over, terrain.cell_at(high) - first + 1, 0), bottom=low[2])


def prism(terrain: Terrain, field: Shape, triangle: Array) -> Placement:
    """It reaches from the triangle down to the base, or somewhat below where the triangle slopes."""
    p, q, r = (
        matvec(field.mat, x) for x in (triangle[0], triangle[1] - triangle[0], triangle[2] - triangle[0])
    )
    up = field.axis * (jnp.max(triangle[:, 2]) + terrain.size[3])
    duals = jnp.stack([cross(r, up), cross(up, q), cross(q, r)], axis=1)
    return Placement(
        origin=field.pos + p, axes=jnp.stack([q, r, up], axis=1), duals=duals / dot(q, duals[:, 0])
    )


def top_normal(place: Placement) -> Array:
    return unit(place.duals[:, 2])[0]


def onto_top(place: Placement, touch: Touch) -> Touch:
    """The contact of the same point of the geom with the plane of the prism's top."""
    point = touch.pos + touch.normal * touch.dist / 2
    up = top_normal(place)
    dist = dot(point - place.origin, up)
    return touch._replace(dist=dist, pos=point - up * dist / 2, normal=up)


class Seam(NamedTuple):
    """What becomes of the nearest points of a prism and a geom."""

    lone: Nearest  # for a single contact
    role: Array  # () int32, of that contact
    flat: Nearest  # from which to look for faces and edges that lie flat


def no_seam(nearest: Nearest) -> Seam:
    return Seam(lone=nearest, role=jnp.int32(AS_FOUND), flat=nearest)


def at_seam(
    terrain: Terrain, field: Shape, part: Index, a: Solid, b: Solid, reach: Array, nearest: Nearest
) -> Seam:
    """A normal that points into the ground beside the prism gives way to that of the prism's top."""
    up = top_normal(a.place)
    enters, is_level = _edges_crossed(terrain, field, part, a.place, nearest)
    tilt = up - nearest.normal
    is_hidden = enters & (dot(tilt, tilt) > _LEVEL**2)

    def redirect(_: Seam) -> Seam:
        lowest, vertex = support(b, -up)
        gap = dot(lowest - a.place.origin, up)
        weights = _weights(a.place, lowest - gap * up)
        is_over = jnp.min(weights) >= -_LEAN
        corners = []
        for k, old in enumerate(nearest.corners):
            on_a = a.vertex(PRISM_VERTEX + k)
            vertices = [jnp.int32(PRISM_VERTEX + k), jnp.where(is_over, vertex, old.vertices[1])]
            corners.append(Corner(point=on_a - lowest, on_a=on_a, vertices=jnp.stack(vertices)))
        on_top = Nearest(gap=gap, normal=up, corners=(corners[0], corners[1], corners[2]), weights=weights)
        # The next prism has the contact if the ground goes on level, or if the point is under that one.
        is_spare = is_level & (dot(nearest.normal, up) > _LEAN)
        is_spare |= dot(nearest.normal, up) < -_LEAN / 2  # it meets a wall that leans over it
        is_spare |= reach - gap > _GRAZING * (reach - nearest.gap)
        point = nearest.on_a + (nearest.gap - b.radius) * nearest.normal
        is_spare |= jnp.min(_weights(a.place, point - up * dot(point - a.place.origin, up))) < -_LEAN / 10
        role = jnp.where(is_over, AS_FOUND, jnp.where(is_spare, SPARE, jnp.int32(ONTO_TOP)))
        return Seam(lone=choose(is_over, on_top, nearest), role=role, flat=on_top)

    return when(is_hidden, redirect, no_seam(nearest))


def _weights(place: Placement, point: Array) -> Array:
    """Of the corners of the prism's top, straight above or below a point."""
    x, y, _ = place.coordinates(point)
    return jnp.stack([1 - x - y, x, y])


def _edges_crossed(
    terrain: Terrain, field: Shape, part: Index, place: Placement, nearest: Nearest
) -> tuple[Array, Array]:
    """Whether the normal points into the ground across an edge that it starts on, and if that is level."""
    weights, nodes = indexed((_weights(place, nearest.on_a), terrain.nodes(part)))
    corners, up = indexed(terrain.triangle(part)), top_normal(place)

    def try_edge(edge: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        opposite, first, second = edge
        node = nodes[first] + nodes[second] - nodes[opposite]  # the third of the triangle beyond
        along = unit(matvec(field.mat, corners[second] - corners[first]))[0]
        beyond = matvec(field.mat, terrain.vertex(node) - corners[first])
        away = unit(beyond - along * dot(beyond, along))[0]
        is_on = (weights[opposite] < _LEAN / 10) & jnp.all((node >= 0) & (node <= terrain.cells))
        leans_out = dot(cross(along, up), nearest.normal) > 0
        enters = is_on & leans_out & (dot(away, nearest.normal) > _LEAN / 10)
        bend = dot(away, up)
        return found[0] | enters, found[1] | (enters & (bend > -_LEAN / 100) & (bend < _LEVEL))

    return over(_EDGES, try_edge, (jnp.bool(False), jnp.bool(False)))
