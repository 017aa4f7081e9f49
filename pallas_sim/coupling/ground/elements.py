"""Quadrature over the buried part of a geom's surface.

The points follow the soil's edge, so a foot that has sunk by a hair is resolved as well as a buried one, and
the sums change continuously as it moves.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.coupling.ground.depths import Terrain
from pallas_sim.coupling.ground.surfaces import Shape, Surfaces
from pallas_sim.geometry.vectors import cross, dot, matvec, perpendicular, ratio, root, unit_or, vecmat
from pallas_sim.kernels import Index, choose, indexed, loop, loop_used, over, when
from pallas_sim.rigid.model.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID, MESH, SPHERE

_LOWER, _UPPER = (3, 6), (2, 5)  # rings and spokes on the halves of a ball. The upper one carries little
_STRIPS = {CAPSULE: 8, CYLINDER: 16}  # around a tube. A cylinder is often a wheel
_CHORDS = 8  # across a disc
_SEGMENTS = 4  # along a tube on uneven ground
_GAUSS = 3**-0.5  # the rule of two points on the interval from -1 to 1
_TURN = 0.2  # rad: half of the angle over which the normals of one element of a ball spread
_GRAZING = 0.05  # the n.v over which a flat face that turns away from the motion loses its force


class Element(NamedTuple):
    point: Array  # (3,)
    normal: Array  # (3,) outwards
    area: Array  # ()
    weight: Array  # () the integral of the depth over that area
    spread: Array | None  # () half of the range of its normals, in rad; None if it is flat

    def leading(self, heading: Array) -> Array:
        """The share of it that faces into the motion."""
        facing = dot(self.normal, heading)
        share = 1 + facing / _GRAZING if self.spread is None else 0.5 + facing * (0.5 / self.spread)
        return jnp.clip(share, 0, 1)


class Placed(NamedTuple):
    shape: Shape
    center: Array  # (3,)
    axes: Array  # (3, 3) as columns
    size: Array  # (3,)
    bare_ends: Array  # (2,) 0 for an end of a capsule that lies within a sphere, and else 1


Visit = Callable[[Element, Any], Any]


def may_be_buried(geom: Placed, terrain: Terrain) -> Array:
    """By the lowest point of a box around it, or of a sphere or a capsule itself."""
    kind, (radius, length, _), rise = geom.shape.kind, geom.size, jnp.abs(geom.axes[2])
    of_box = dot(rise, jnp.where(kind == CYLINDER, jnp.stack([radius, radius, length]), geom.size))
    reach = jnp.where(kind == SPHERE, radius, jnp.where(kind == CAPSULE, radius + length * rise[2], of_box))
    return (kind >= SPHERE) & (terrain.most_depth(geom.center) + reach > 0)


def covered_by(geom: Placed, other: Placed) -> Placed:
    """A shin often ends inside its round foot, where the soil cannot reach it. It may stick out by 5%."""
    radius, ball = geom.size[0], other.size[0]

    def bare(outwards: Array) -> Array:
        offset = other.center - (geom.center + geom.size[1] * outwards)
        ahead = dot(offset, outwards)
        aside = root(dot(offset, offset) - ahead**2 + (1e-3 * radius) ** 2)
        to_rim, to_dome = root(ahead**2 + (aside + radius) ** 2), root(dot(offset, offset)) + radius
        return jnp.clip((jnp.where(ahead > 0, to_rim, to_dome) / ball - 1.05) * 10, 0, 1)

    ends = jnp.stack([bare(-geom.axes[:, 2]), bare(geom.axes[:, 2])])
    return geom._replace(bare_ends=jnp.minimum(geom.bare_ends, ends))


def over_elements(geom: Placed, surfaces: Surfaces, terrain: Terrain, visit: Visit, sums: Any) -> Any:
    """Runs `sums = visit(element, sums)` for the buried elements of a geom."""
    pieces: dict[tuple[int, ...], Callable[..., Any]] = {
        (SPHERE, CAPSULE): _round_ends,
        (ELLIPSOID,): _ellipsoid,
        (CAPSULE, CYLINDER): _tube,
        (CYLINDER,): _flat_ends,
        (BOX, MESH): functools.partial(_polyhedron, surfaces.triangles),
    }
    is_near = may_be_buried(geom, terrain)
    for kinds, piece in pieces.items():
        if surfaces.kinds.intersection(kinds):
            has_piece = (geom.shape.kind == kinds[0]) | (geom.shape.kind == kinds[-1])
            sums = when(is_near & has_piece, functools.partial(piece, geom, terrain, visit), sums)
    return sums


def _over_cap(buried: Array, axes: Array | None, visit: Callable[..., Any], sums: Any) -> Any:
    """`visit(point, area, spread, sums)` on the unit ball, from its bottom to the height `buried`.

    Each half has its own rule, since the force of a vertical push ends at the equator. The ball's `axes` are
    columns, of which the last points up; None means the world's.
    """
    spread = _TURN * jnp.sqrt(jnp.clip(buried, 1e-6, 1))
    rings, spokes = (indexed(x.astype(buried.dtype)) for x in _ball_rules())

    def on_ring(ring: Index, sums: Any) -> Any:
        below, fraction, share = rings[ring]
        height = jnp.minimum(buried - below, 1)
        rise = below + fraction * height
        width = root(rise * (2 - rise))

        def at(spoke: Index, sums: Any) -> Any:
            point = jnp.stack([*(width * spokes[ring, spoke]), rise - 1])
            return visit(point if axes is None else matvec(axes, point), share * height, spread, sums)

        count = jnp.where(ring < _LOWER[0], jnp.int32(_LOWER[1]), jnp.int32(_UPPER[1]))
        return when(height > 0, functools.partial(loop_used, count, _LOWER[1], at), sums)

    return loop(0, len(rings), on_ring, sums)


def _axes_about(up: Array, across: Array) -> Array:
    first = unit_or(across - dot(across, up) * up, perpendicular(up))[0]
    return jnp.stack([first, cross(up, first), up], axis=1)


def _ball_rules() -> tuple[np.ndarray, np.ndarray]:
    """Each ring's half, fraction of the buried height and area of a point; and its spokes' directions."""
    rings, azimuths = [], []
    for half, (count, spokes) in enumerate((_LOWER, _UPPER)):
        for k, (node, weight) in enumerate(zip(*np.polynomial.legendre.leggauss(count))):
            rings.append((half, (node + 1) / 2, weight * np.pi / spokes))
            azimuths.append((np.arange(_LOWER[1]) + k % 2 / 2) * 2 * np.pi / spokes)
    return np.array(rings), np.stack([np.cos(azimuths), np.sin(azimuths)], axis=-1)


def _round_ends(geom: Placed, terrain: Terrain, visit: Visit, sums: Any) -> Any:
    """A sphere, or a capsule's two ends, which are the outer halves of two spheres."""
    is_capsule, radius = geom.shape.kind == CAPSULE, geom.size[0]
    east = jnp.eye(3, dtype=radius.dtype)[0]

    def on_end(end: Index, sums: Any) -> Any:
        outwards = jnp.where(end == 0, -geom.axes[:, 2], geom.axes[:, 2])
        center = geom.center + jnp.where(is_capsule, geom.size[1], 0) * outwards
        bare = jnp.where(end == 0, geom.bare_ends[0], geom.bare_ends[1])
        plane = terrain.plane(center, radius)
        down, steepness = unit_or(plane.down, plane.down)

        def at(normal: Array, share: Array, spread: Array, sums: Any) -> Any:
            outer = jnp.clip(0.5 + dot(normal, outwards) * (0.5 / spread), 0, 1)
            area = radius**2 * share * jnp.where(is_capsule, bare * outer, 1)
            weight = area * terrain.depth_near(plane, center, radius * normal)
            element = Element(
                point=center + radius * normal, normal=normal, area=area, weight=weight, spread=spread
            )
            return visit(element, sums)

        buried = 1 + (plane.depth + plane.margin) / (radius * steepness)
        is_buried = (buried > 0) & jnp.where(is_capsule, bare > 0, end == 0)
        axes = None if terrain.is_level else _axes_about(-down, east)
        return when(is_buried, functools.partial(_over_cap, buried, axes, at), sums)

    return loop(0, 2, on_end, sums)


def _ellipsoid(geom: Placed, terrain: Terrain, visit: Visit, sums: Any) -> Any:
    """As the image of a ball, in whose space the soil's surface is a plane too."""
    stretch, duals = geom.axes * geom.size[None], geom.axes / geom.size[None]
    plane = terrain.plane(geom.center, jnp.max(geom.size))
    down, steepness = unit_or(vecmat(plane.down, stretch), plane.down)

    def at(on_ball: Array, share: Array, spread: Array, sums: Any) -> Any:
        offset = matvec(stretch, on_ball)
        normal, scale = unit_or(matvec(duals, on_ball), on_ball)
        area = share * scale * (geom.size[0] * geom.size[1] * geom.size[2])
        weight = area * terrain.depth_near(plane, geom.center, offset)
        spread *= jnp.minimum(1 / (scale * jnp.max(geom.size)), 1)  # its flat sides are less curved
        return visit(
            Element(point=geom.center + offset, normal=normal, area=area, weight=weight, spread=spread), sums
        )

    return _over_cap(1 + (plane.depth + plane.margin) / steepness, _axes_about(-down, duals[0]), at, sums)


class _Arc(NamedTuple):
    """The buried part of a circle about a geom's z axis."""

    lowest: Array  # (3,) the unit vector to its middle
    sideways: Array  # (3,)
    angle: Array  # () to either end


def _buried_arc(geom: Placed, down: Array, depth: Array) -> _Arc:
    """`depth` is that of the circle's centre."""
    radius, axis = geom.size[0], geom.axes[:, 2]
    slope = down - dot(down, axis) * axis
    dip = radius * root(dot(slope, slope))
    is_cut = jnp.abs(depth) < dip * (1 - 1e-6)
    partly = jnp.arccos(jnp.where(is_cut, -depth / jnp.where(is_cut, dip, 1), 0))
    # An upright circle has no lowest point, so one that is wholly buried counts from the geom's own x axis.
    lowest = unit_or(radius * slope + jnp.maximum(depth - dip, 0) * geom.axes[:, 0], geom.axes[:, 0])[0]
    angle = jnp.where(is_cut, partly, jnp.where(depth > 0, np.pi, 0))
    return _Arc(lowest=lowest, sideways=cross(axis, lowest), angle=angle)


def _tube(geom: Placed, terrain: Terrain, visit: Visit, sums: Any) -> Any:
    """The curved side of a capsule or a cylinder, in strips along its axis."""
    radius, segments = geom.size[0], 1 if terrain.is_level else _SEGMENTS
    strips = jnp.where(geom.shape.kind == CAPSULE, jnp.int32(_STRIPS[CAPSULE]), jnp.int32(_STRIPS[CYLINDER]))
    length = 2 * geom.size[1] / segments

    def on_segment(segment: Index, sums: Any) -> Any:
        start = geom.center + (segment.astype(length.dtype) * length - geom.size[1]) * geom.axes[:, 2]
        ends = [(x, terrain.plane(x, radius)) for x in (start, start + length * geom.axes[:, 2])]
        (deep, plane), (shallow, other) = _deeper_first(ends, ends[0][1].depth >= ends[1][1].depth)
        arc = _buried_arc(geom, plane.down, plane.depth + plane.margin)
        width = 2 * arc.angle / strips.astype(length.dtype)

        def on_strip(turn: Array, _: Index, known: tuple[Array, Any]) -> tuple[Array, Any]:
            (cos, sin), sums = known
            normal = cos * arc.lowest + sin * arc.sideways
            most = terrain.depth_near(plane, deep, radius * normal)
            least = other.depth + radius * dot(other.down, normal)
            buried = _buried_share(most, least)
            area = radius * width * length * buried / 2

            def at(fraction: Array, sums: Any) -> Any:
                point = deep + (fraction * buried) * (shallow - deep) + radius * normal
                weight = area * jnp.maximum(terrain.depth(point), 0)
                return visit(
                    Element(point=point, normal=normal, area=area, weight=weight, spread=width / 2), sums
                )

            turned = jnp.stack([cos * turn[0] - sin * turn[1], sin * turn[0] + cos * turn[1]])
            return turned, over(np.array([1 - _GAUSS, 1 + _GAUSS], length.dtype) / 2, at, sums)

        def on_arc(sums: Any) -> Any:
            first, turn = (jnp.stack([jnp.cos(x), jnp.sin(x)]) for x in (width / 2 - arc.angle, width))
            _, sums = loop_used(strips, _STRIPS[CYLINDER], functools.partial(on_strip, turn), (first, sums))
            return sums

        return when(arc.angle > 0, on_arc, sums)

    return loop(0, segments, on_segment, sums)


def _flat_ends(geom: Placed, terrain: Terrain, visit: Visit, sums: Any) -> Any:
    """A cylinder's two discs, in chords that are level."""
    radius = geom.size[0]
    chords, sides = np.meshgrid((np.arange(_CHORDS) + 0.5) / _CHORDS, (-_GAUSS, _GAUSS))
    nodes = np.column_stack([chords.ravel(), sides.ravel()]).astype(radius.dtype)

    def on_end(end: Index, sums: Any) -> Any:
        normal = jnp.where(end == 0, -geom.axes[:, 2], geom.axes[:, 2])
        center = geom.center + geom.size[1] * normal
        plane = terrain.plane(center, radius)
        arc = _buried_arc(geom, plane.down, plane.depth + plane.margin)

        def at(node: Array, sums: Any) -> Any:
            angle = node[0] * arc.angle
            half_chord = radius * jnp.sin(angle)
            offset = radius * jnp.cos(angle) * arc.lowest + node[1] * half_chord * arc.sideways
            area = half_chord**2 * arc.angle / _CHORDS
            weight = area * terrain.depth_near(plane, center, offset)
            return visit(
                Element(point=center + offset, normal=normal, area=area, weight=weight, spread=None), sums
            )

        return when(arc.angle > 0, functools.partial(over, nodes, at), sums)

    return loop(0, 2, on_end, sums)


def _polyhedron(triangles: Array, geom: Placed, terrain: Terrain, visit: Visit, sums: Any) -> Any:
    stretch = geom.axes * geom.size[None]

    def on_triangle(k: Index, sums: Any) -> Any:
        corners = [geom.center + matvec(stretch, corner) for corner in triangles[geom.shape.first + k]]
        depths = [terrain.depth(corner) for corner in corners]
        is_buried = (depths[0] > 0) | (depths[1] > 0) | (depths[2] > 0)
        return when(is_buried, lambda sums: visit(_buried_triangle(corners, depths), sums), sums)

    return loop_used(geom.shape.count, len(triangles), on_triangle, sums)


def _buried_triangle(corners: list[Array], depths: list[Array]) -> Element:
    """With the exact integral of the depth, at its centre of pressure. What is buried is two triangles."""
    normal, doubled = unit_or(
        cross(corners[1] - corners[0], corners[2] - corners[0]), jnp.zeros_like(corners[0])
    )
    ordered = list(zip(corners, depths))
    for k in (0, 1, 0):
        ordered[k : k + 2] = _deeper_first(ordered[k : k + 2], ordered[k][1] >= ordered[k + 1][1])
    (a, da), (b, db), (c, dc) = ordered
    ab, bc, ac = _buried_share(da, db), _buried_share(db, dc), _buried_share(da, dc)
    on_ac = ac * (c - a)
    between = jnp.where(db > 0, (b - a) + bc * (c - b), on_ac)
    first, second = jnp.where(db > 0, bc, ab * ac), jnp.where(db > 0, (1 - bc) * ac, 0)
    db, dc = jnp.maximum(db, 0), jnp.maximum(dc, 0)
    total = da + db + dc
    weight = first * total + second * da
    moment = first * ((total + db) * ab * (b - a) + (total + dc) * between) + second * da * (between + on_ac)
    return Element(
        point=a + moment * ratio(0.25, jnp.where(weight > 1e-15, weight, 0)),
        normal=normal,
        area=(first + second) * doubled / 2,
        weight=weight * doubled / 6,
        spread=None,
    )


def _buried_share(deep: Array, shallow: Array) -> Array:
    """Of a line between points at these depths."""
    below = jnp.maximum(deep, 0)
    return jnp.where(shallow > 0, 1, below / jnp.maximum(below - shallow, 1e-15))


def _deeper_first(pair: list[Any], is_in_order: Array) -> list[Any]:
    return [choose(is_in_order, pair[0], pair[1]), choose(is_in_order, pair[1], pair[0])]
