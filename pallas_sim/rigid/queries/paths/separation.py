"""Looks for a plane between one geom and the convex hull of two placements of another, by GJK's method.

All is in the frame of the first geom. A motion is called clear only once such a plane has been found, so an
iteration that stalls can cost a path, but never pass a collision.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders.shapes import FAR, Shape
from pallas_sim.geometry.vectors import dot, matvec, unit
from pallas_sim.kernels import Index, Table, choose, loop, loop_while, when
from pallas_sim.rigid.collision.convex import gjk, ground
from pallas_sim.rigid.collision.convex.solids import Corner, Placement, Solid, core_size, support
from pallas_sim.rigid.collision.terrain import Terrain
from pallas_sim.rigid.model.tables import BOX, HFIELD, MESH, PLANE, Hulls
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.queries.paths.boxes import Box
from pallas_sim.rigid.queries.paths.linkage import Linkage
from pallas_sim.rigid.queries.paths.scene import Scene, length
from pallas_sim.rigid.queries.paths.supports import estimate_support

CLEAR, UNPROVEN, BLOCKED = range(3)  # a shorter motion may prove clear, unless the hull itself is too near
_ITERATIONS = 32


class Heights(NamedTuple):
    """The height fields of one problem."""

    address: Array  # () int32, of its part of `World.ground`
    size: Array  # as hfield_size


class World(NamedTuple):
    topology: Topology
    linkage: Linkage
    hulls: Hulls  # in the working precision
    estimates: Table  # of `supports`, likewise
    scene: Scene
    heights: Heights
    ground: Array  # the hfield_data of all problems

    def shape_of(self, part: Index) -> tuple[Array, Array]:
        """A part's type, and its row in the tables of shapes. If all lanes share them, lookups cost less."""
        if self.topology.variants is not None:
            return self.scene.parts.kind[part], self.scene.parts.shape[part]
        geom = self.linkage.parts[part].geom
        return self.topology.geom_type[geom], geom


class Passage(NamedTuple):
    """How the second part of a pair moves past the first."""

    first: Index
    second: Index
    ends: tuple[Shape, Shape]  # of the second's box
    own: Box  # around the first
    swept: Box  # around both ends
    sag: Array


def _solid(world: World, side: int, part: Index, pos: Array, axes: Array, radius: Array) -> Solid:
    kinds = frozenset(BOX if kind == PLANE else kind for kind in world.linkage.kinds[side])
    kind, shape = world.shape_of(part)
    place = Placement(origin=pos, axes=axes, duals=axes)  # nothing here reads the duals
    kind = jnp.where(kind == PLANE, BOX, kind)
    return Solid(hulls=world.hulls, kinds=kinds, kind=kind, geom=shape, place=place, radius=radius)


def _fixed_solid(world: World, passage: Passage) -> Solid:
    """For a plane, it is a block that reaches well past the other geom."""
    kind, _ = world.shape_of(passage.first)
    half, radius = core_size(kind, world.scene.parts.size[passage.first])
    pos = world.scene.parts.origin[passage.first]
    if PLANE in world.linkage.kinds[0]:
        low, high = passage.swept
        width = length(high - low) + jnp.abs(low[2])
        under = jnp.append((low + high)[:2] / 2, -width)
        pos, half = choose(kind == PLANE, (under, jnp.full(3, width)), (pos, half))
    return _solid(world, 0, passage.first, pos, jnp.where(jnp.eye(3, dtype=bool), half[None], 0), radius)


def _moving_solids(world: World, passage: Passage, skin: Array) -> tuple[Solid, Solid]:
    parts = world.scene.parts
    half, radius = core_size(world.shape_of(passage.second)[0], parts.size[passage.second])
    half = jnp.where(radius > 0, half, jnp.maximum(half - skin, half / 8))
    radius = jnp.maximum(radius - skin, radius / 8)
    origin = parts.origin[passage.second]
    a, b = (
        _solid(world, 1, passage.second, end.pos + matvec(end.mat, origin), end.mat * half[None], radius)
        for end in passage.ends
    )
    return a, b


class _Search(NamedTuple):
    iterations: Array
    going: Array
    verdict: Array
    gap: Array  # no less than the true one
    normal: Array
    corners: tuple[Corner, Corner, Corner]


class _Solids(NamedTuple):
    estimates: Table
    fixed: Solid
    moving: tuple[Solid, Solid]

    def nearest_along(self, normal: Array, enough: Array) -> tuple[Array, Array]:
        """A point of the Minkowski difference, and whether the solids are `enough` apart along the normal.

        If they are not, the point shows it. A mesh is climbed only if the estimates leave that open.
        """

        def compare(on_fixed: Array, a: Array, b: Array) -> tuple[Array, Array]:
            point = on_fixed - jnp.where(dot(a - b, normal) < 0, a, b)
            return point, -dot(point, normal) > enough

        def climb(_: tuple[Array, Array]) -> tuple[Array, Array]:
            return compare(support(self.fixed, normal)[0], *(support(x, -normal)[0] for x in self.moving))

        on_fixed, doubt = estimate_support(self.estimates, self.fixed, normal)
        (a, doubt_a), (b, doubt_b) = (estimate_support(self.estimates, x, -normal) for x in self.moving)
        point, seems_apart = compare(on_fixed, a, b)
        if MESH not in self.fixed.kinds | self.moving[0].kinds:
            return point, seems_apart
        gap = jnp.minimum(dot(a - on_fixed, normal) - doubt_a, dot(b - on_fixed, normal) - doubt_b) - doubt
        return when(seems_apart & ~(gap > enough), climb, (point, seems_apart))


def _corner(point: Array) -> Corner:
    return Corner(point=point, on_a=point, vertices=jnp.zeros(2, jnp.int32))


def _with_corner(point: Array, touching: Array, enough: Array, search: _Search) -> _Search:
    def reduce(_: object) -> tuple[tuple[Array, Array, tuple[Corner, Corner, Corner]], Array]:
        found, holds = gjk.reduced(new, search.corners)
        return (found.gap, found.normal, found.corners), holds

    new, at_least = _corner(point), -dot(point, search.normal)
    normal, gap = unit(-point)
    alone = (gap, normal, (new, new, new)), jnp.bool(False)
    (gap, normal, corners), holds = when(search.iterations > 0, reduce, alone)
    is_closer = ~(holds & (at_least < 0)) & (gap < search.gap)
    is_blocked = (gap <= touching) | (~is_closer & (at_least < touching))
    return _Search(
        iterations=search.iterations + 1,
        going=is_closer & (gap > enough) & (search.iterations < _ITERATIONS),
        verdict=jnp.where(is_blocked, BLOCKED, jnp.int32(UNPROVEN)),
        gap=gap,
        normal=normal,
        corners=corners,
    )


def _search(
    solids: _Solids, guess: Array, least: Array, doubt: Array, is_wanted: Array
) -> tuple[Array, Array]:
    """The verdict on whether the solids are `least + doubt` apart, and the last normal that was tried."""
    touching = least + solids.fixed.radius + solids.moving[0].radius
    enough = touching + doubt + 4 * jnp.finfo(least.dtype).eps * jnp.sum(jnp.abs(solids.fixed.place.axes))

    def step(search: _Search) -> _Search:
        point, is_apart = solids.nearest_along(search.normal, enough)
        parted = search._replace(going=jnp.bool(False), verdict=jnp.int32(CLEAR))
        return when(~is_apart, functools.partial(_with_corner, point, touching, enough), parted)

    start = _Search(
        iterations=jnp.int32(0),
        going=is_wanted,
        verdict=jnp.int32(CLEAR),
        gap=jnp.asarray(FAR, guess.dtype),
        normal=guess,
        corners=(_corner(guess),) * 3,
    )
    last = loop_while(lambda search: search.going, step, start)
    return last.verdict, last.normal


def _terrain(world: World, part: Index) -> Terrain:
    grid = world.topology.geom_grid[world.linkage.parts[part].geom]
    return Terrain(
        data=world.ground,
        address=world.heights.address + grid.address,
        cells=jnp.stack([grid.columns, grid.rows]) - 1,
        size=world.heights.size[grid.hfield],
    )


def separate(world: World, passage: Passage, least: Array, hint: Array) -> tuple[Array, Array]:
    """The verdict on whether the pair stays `least` apart, and the normal that shows it, or else zero.

    `hint` is such a normal from an earlier motion. A `least` of -FAR means that the pair does not count.
    """
    fixed, rounding = _fixed_solid(world, passage), world.scene.rounding
    moving = _moving_solids(world, passage, skin=jnp.maximum(-least - rounding, 0))
    solids = _Solids(estimates=world.estimates, fixed=fixed, moving=moving)
    doubt = passage.sag + jnp.clip(rounding + least, 0, rounding)
    is_wanted, least = least > -FAR, jnp.maximum(least, 0)
    guess = jnp.where(dot(hint, hint) > 0.5, hint, passage.own.way_to(passage.swept))
    if HFIELD not in fixed.kinds:
        verdict, normal = _search(solids, guess, least, doubt, is_wanted)
        return verdict, jnp.where(verdict == CLEAR, normal, 0)

    terrain, is_ground = _terrain(world, passage.first), fixed.is_any(HFIELD)
    low, high = passage.swept.widened(least + doubt)
    first = terrain.cell_at(low)
    under = ground.Footprint(first=first, cells=terrain.cell_at(high) - first + 1, bottom=low[2])
    field = Shape(pos=jnp.zeros_like(guess), mat=jnp.eye(3, dtype=guess.dtype), size=terrain.size[:3])

    def try_prism(k: Index, found: tuple[Array, Array]) -> tuple[Array, Array]:
        triangle = terrain.triangle(under.part(terrain, k))

        def test(_: tuple[Array, Array]) -> tuple[Array, Array]:
            prism = ground.prism(terrain, field, triangle)
            up = unit(prism.duals[:, 2])[0]
            place, way = choose(is_ground, (prism, up), (fixed.place, guess))
            return _search(solids._replace(fixed=fixed._replace(place=place)), way, least, doubt, is_wanted)

        is_high = ~is_ground | (jnp.max(triangle[:, 2]) >= under.bottom)
        return when((found[0] == CLEAR) & is_high, test, found)

    count = jnp.where(is_ground, 2 * under.cells[0] * under.cells[1], 1)
    verdict, normal = loop(0, count, try_prism, (jnp.int32(CLEAR), guess))
    return verdict, jnp.where(verdict == CLEAR, normal, 0)
