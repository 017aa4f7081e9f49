"""Convex geoms as the general collider sees them: a unit form, an affine map, and a radius around that.

A sphere is a ball that has shrunk to a point, and a capsule is a tube that has shrunk to its axis. The form
is a value, not a type, so one copy of the collider serves every pair.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.colliders.shapes import Shape
from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, sign, unit, vecmat
from pallas_sim.kernels import Index, choose, loop, loop_while, when
from pallas_sim.rigid.model.tables import (
    BOX,
    CAPSULE,
    CUBE_VERTEX,
    CYLINDER,
    ELLIPSOID,
    HFIELD,
    MESH,
    PRISM_VERTEX,
    SPHERE,
    TUBE_VERTEX,
    Hulls,
)


def in_precision(hulls: Hulls | None, dtype: np.dtype) -> Hulls | None:
    return jax.tree.map(lambda x: x.astype(dtype) if np.asarray(x).dtype == float else x, hulls)


class Placement(NamedTuple):
    """The unit form's point u is at `origin + axes @ u`."""

    origin: Array  # (3,)
    axes: Array  # (3, 3)
    duals: Array  # (3, 3) the inverse's transpose, which maps normals; zero along an axis that has no length

    def at(self, point: Array) -> Array:
        return self.origin + matvec(self.axes, point)

    def coordinates(self, point: Array) -> Array:
        return vecmat(point - self.origin, self.duals)

    def normal(self, of_form: Array) -> Array:
        return unit(matvec(self.duals, of_form))[0]


class Solid(NamedTuple):
    hulls: Hulls  # in the working precision
    kinds: frozenset[int]  # what `kind` can be; the others get no code
    kind: Array  # () int32, a geom type; a height field stands for one of its prisms
    geom: Index  # its row in the tables of shapes
    place: Placement
    radius: Array  # ()

    def is_any(self, *kinds: int) -> Array:
        found = jnp.bool(self.kinds <= set(kinds))
        for kind in sorted(self.kinds.intersection(kinds)):
            found |= self.kind == kind
        return found

    @property
    def extent(self) -> Array:
        """A length of the order of its size, from which tolerances follow."""
        return jnp.sqrt(jnp.sum(self.place.axes**2)) + self.radius

    def vertex(self, index: Index) -> Array:
        return self.place.at(self.hulls.vertices[index])


def core_size(kind: Index, size: Array) -> tuple[Array, Array]:
    """The half-widths of a geom without its rounding, and the radius of that."""
    is_round, is_tube = (kind == SPHERE) | (kind == CAPSULE), (kind == CAPSULE) | (kind == CYLINDER)
    width = jnp.where(is_round, 0, size[0])
    length = jnp.where(is_tube, size[1], jnp.where(is_round, 0, size[2]))
    depth = jnp.where(is_tube | is_round, width, size[1])
    return jnp.stack([width, depth, length]), jnp.where(is_round, size[0], 0)


def make_solid(hulls: Hulls, kinds: frozenset[int], kind: Array, geom: Index, shape: Shape) -> Solid:
    half, radius = core_size(kind, shape.size)
    inverse = jnp.where(half > TINY, 1 / jnp.where(half > TINY, half, 1), 0)
    place = Placement(origin=shape.pos, axes=shape.mat * half[None], duals=shape.mat * inverse[None])
    return Solid(hulls=hulls, kinds=kinds, kind=kind, geom=geom, place=place, radius=radius)


def across(vector: Array) -> Array:
    """Some unit vector at right angles to `vector`."""
    x, y, z = jnp.abs(vector)
    shortest = jnp.stack([(x <= y) & (x <= z), (y < x) & (y <= z), (z < x) & (z < y)])
    return unit(cross(vector, shortest.astype(vector.dtype)))[0]


def curved_part(solid: Solid, way: Array) -> tuple[Array, Array]:
    """The direction and length of what the curved surface sees of `way`, which is in the form's space."""
    return unit(jnp.stack([way[0], way[1], jnp.where(solid.is_any(SPHERE, ELLIPSOID), way[2], 0)]))


def support(solid: Solid, direction: Array) -> tuple[Array, Array]:
    """The point of the core that is furthest in a direction, and its vertex.

    A ball has one vertex, and a tube has one for each end.
    """
    way = vecmat(direction, solid.place.axes)
    up = (way >= 0).astype(jnp.int32)
    best = sign(way), CUBE_VERTEX + up[0] + 2 * up[1] + 4 * up[2]
    if solid.kinds - {BOX, MESH, HFIELD}:
        point = curved_part(solid, way)[0]
        is_tube = solid.is_any(CAPSULE, CYLINDER)
        point = jnp.append(point[:2], jnp.where(is_tube, sign(way[2]), point[2]))
        best = choose(solid.is_any(BOX), best, (point, jnp.where(is_tube, TUBE_VERTEX + up[2], 0)))
    if HFIELD in solid.kinds:
        x, y = (way[0] > 0) & (way[0] >= way[1]), (way[1] > 0) & (way[1] > way[0])
        corner = jnp.stack([x.astype(jnp.int32), y.astype(jnp.int32), up[2] - 1])
        vertex = PRISM_VERTEX + corner[0] + 2 * corner[1] - 3 * corner[2]
        best = choose(solid.is_any(HFIELD), (corner.astype(way.dtype), vertex), best)
    if MESH in solid.kinds:
        best = when(solid.is_any(MESH), lambda _: climb(solid.hulls, solid.geom, way), best)
    return solid.place.at(best[0]), best[1]


def guide_cell(hulls: Hulls, geom: Index, way: Array) -> Array:
    """The cell of a mesh's cube map that `way` points at, as its place in `Hulls.guide`."""
    cube_map = hulls.geom_guide[geom]
    cells = cube_map.cells
    x, y, z = way
    ax, ay, az = jnp.abs(way)
    on_x = (ax >= ay) & (ax >= az)
    on_y = ay >= az
    major, *minor = choose(on_x, (x, y, z), choose(on_y, (y, z, x), (z, x, y)))
    side = 4 - 2 * (on_x | on_y).astype(jnp.int32) - 2 * on_x.astype(jnp.int32) + (major < 0)
    places = (jnp.stack(minor) / jnp.maximum(jnp.abs(major), TINY**2) + 1) * (cells.astype(way.dtype) / 2)
    row, column = jnp.clip(places.astype(jnp.int32), 0, cells - 1)
    return cube_map.address + (side * cells + row) * cells + column


class _Peak(NamedTuple):
    height: Array
    vertex: Array  # as a float


def climb(hulls: Hulls, geom: Index, way: Array) -> tuple[Array, Array]:
    """A mesh's furthest vertex, by walking uphill along its edges from a good guess."""

    def try_neighbor(k: Index, best: _Peak) -> _Peak:
        neighbor = hulls.neighbors[k]
        height = dot(jnp.stack([neighbor.x, neighbor.y, neighbor.z]), way)
        return choose(height > best.height, _Peak(height=height, vertex=neighbor.vertex), best)

    def step(walk: tuple[Array, _Peak]) -> tuple[Array, _Peak]:
        _, here = walk
        start, stop = hulls.neighbor_spans[here.vertex.astype(jnp.int32)]
        return here.vertex, loop(start, stop, try_neighbor, here)

    def has_moved(walk: tuple[Array, _Peak]) -> Array:
        before, here = walk
        return before != here.vertex

    first = hulls.guide[guide_cell(hulls, geom, way)]
    start = _Peak(height=dot(hulls.vertices[first], way), vertex=first.astype(way.dtype))
    top = loop_while(has_moved, step, (-jnp.ones((), way.dtype), start))[0].astype(jnp.int32)
    return hulls.vertices[top], top


class Corner(NamedTuple):
    """A point of the Minkowski difference A - B, with where it came from."""

    point: Array  # (3,)
    on_a: Array  # (3,)
    vertices: Array  # (2,) int32, of A and of B


def furthest(a: Solid, b: Solid, direction: Array) -> Corner:
    on_a, of_a = support(a, direction)
    on_b, of_b = support(b, -direction)
    return Corner(point=on_a - on_b, on_a=on_a, vertices=jnp.stack([of_a, of_b]))


class Nearest(NamedTuple):
    """How two cores are nearest, or least deep in each other."""

    gap: Array  # () negative when they overlap
    normal: Array  # (3,) from A to B
    corners: tuple[Corner, Corner, Corner]  # that span the nearest feature; some may repeat
    weights: Array  # (3,) of the corners

    @property
    def on_a(self) -> Array:
        return vecmat(self.weights, jnp.stack([corner.on_a for corner in self.corners]))

    def vertices(self, side: int) -> tuple[Array, Array, Array]:
        """One vertex of that side's feature, another if it has one, and how many it has."""
        i, j, k = (corner.vertices[side] for corner in self.corners)
        count = 1 + (j != i).astype(jnp.int32) + ((k != i) & (k != j))
        return i, jnp.where(j != i, j, k), count
