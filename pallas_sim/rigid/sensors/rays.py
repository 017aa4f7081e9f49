"""Where a ray first meets a geom. Distances are in multiples of the ray's direction."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.colliders.shapes import Shape
from pallas_sim.geometry.rays import (
    MISS,
    Hit,
    Span,
    first_crossing,
    nearer,
    seen_from,
    through_ball,
    through_both,
    through_box,
    to_mesh,
    to_plane,
    to_triangle,
)
from pallas_sim.geometry.vectors import TINY, cross, dot, sign
from pallas_sim.kernels import Index, choose, indexed, loop_while, over, when
from pallas_sim.rigid.collision.terrain import Terrain, terrain_of
from pallas_sim.rigid.model.records import VisibleGeom
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID, HFIELD, MESH, PLANE
from pallas_sim.rigid.smooth.kinematics import Poses, geom_frame


def to_primitive(kind: Index, size: Array, start: Array, way: Array) -> Array:
    """In the frame of a sphere, capsule, ellipsoid, cylinder or box."""
    radii = jnp.where(kind == ELLIPSOID, size, size[0])
    radii = jnp.where(radii > 0, radii, 1)
    tube = through_both(
        through_ball(start[:2] / radii[:2], way[:2] / radii[:2]), through_box(size[1:2], start[2:], way[2:])
    )
    lift = jnp.array([0, 0, 1], size.dtype) * jnp.where(kind == CAPSULE, size[1], 0)
    top, bottom = (through_ball((start + end) / radii, way / radii) for end in (-lift, lift))
    capsule = jnp.stack([top[0], bottom[0], tube[0]]).min(), jnp.stack([top[1], bottom[1], tube[1]]).max()
    span = choose(kind == CAPSULE, capsule, choose(kind == CYLINDER, tube, top))
    return first_crossing(choose(kind == BOX, through_box(size, start, way), span))


def _terrain_sides(terrain: Terrain, start: Array, way: Array) -> Array:
    """(3,): where the ray enters and leaves the box around the hills, and where it meets the base below."""
    x, y, top, base = terrain.size

    def box(height: Array) -> Span:
        middle = jnp.array([0, 0, 1], x.dtype) * height / 2
        return through_box(jnp.stack([x, y, abs(height) / 2]), start - middle, way)

    return jnp.stack([*box(top), first_crossing(box(-base))])


def _search_terrain(terrain: Terrain, start: Array, way: Array, hit: Hit) -> Hit:
    """Walks the cells under the ray, in order. The parts -1 to -3 stand for `_terrain_sides`."""
    enter, leave, to_base = _terrain_sides(terrain, start, way)
    for part, distance in ((-1, enter), (-2, leave)):
        point = start + distance * way
        a, b, c = terrain.triangle(terrain.part_at(point))
        is_below = dot(cross(b - a, c - a), point - a) < 0
        hit = nearer(hit, part, distance, (distance >= 0) & (enter <= leave) & is_below)
    hit = nearer(hit, -3, to_base, True)
    begin = jnp.maximum(enter, 0)
    cell = terrain.cell_at(start + begin * way)
    forward = way[:2] >= 0
    pace = 1 / jnp.maximum(jnp.abs(way[:2]), 1e-12)

    def going(carry: tuple[Array, Array, Hit]) -> Array:
        cell, reached, hit = carry
        return jnp.all((cell >= 0) & (cell < terrain.cells)) & (reached <= leave) & (reached < hit.distance)

    def visit(carry: tuple[Array, Array, Hit]) -> tuple[Array, Array, Hit]:
        cell, _, hit = carry
        for half in range(2):
            part = terrain.part(cell, half)
            hit = nearer(hit, part, *to_triangle(terrain.triangle(part), start, way))
        walls = (terrain.ground(cell + forward) - start[:2]) * sign(way[:2]) * pace
        crosses = jnp.stack([walls[0] <= walls[1], ~(walls[0] <= walls[1])])
        return cell + jnp.where(crosses, 2 * forward.astype(jnp.int32) - 1, 0), jnp.min(walls), hit

    return loop_while(going, visit, (cell, begin, hit))[2]


class _LocalRay(NamedTuple):
    """A ray in a geom's frame. For a mesh it is also scaled, as the triangles are."""

    kind: Index
    size: Array
    start: Array
    way: Array


def _local_ray(system: System, poses: Poses, geom: Index, start: Array, way: Array) -> _LocalRay:
    pos, mat = geom_frame(system, poses, geom)
    kind, size = system.topology.geom_type[geom], system.geom_size[geom]
    start, way = seen_from(Shape(pos=pos, mat=mat, size=size), start, way)
    scale = 1 / jnp.where(kind == MESH, jnp.maximum(size, TINY), 1)
    return _LocalRay(kind=kind, size=size, start=start * scale, way=way * scale)


def _search(system: System, poses: Poses, start: Array, way: Array, body: Index) -> tuple[Array, Hit]:
    """The nearest geom that is not on `body`, or -1, and the hit there."""
    tree, scenery = system.topology, system.topology.sensors.scenery
    assert scenery is not None
    kinds = set(tree.geom_type[scenery.geoms.columns.geom].tolist())

    def try_geom(visible: VisibleGeom, best: tuple[Array, Hit]) -> tuple[Array, Hit]:
        ray = _local_ray(system, poses, visible.geom, start, way)

        def on_plane(hit: Hit) -> Hit:
            return nearer(hit, 0, to_plane(ray.size, ray.start, ray.way), True)

        def on_primitive(hit: Hit) -> Hit:
            return nearer(hit, 0, to_primitive(ray.kind, ray.size, ray.start, ray.way), True)

        def on_mesh(hit: Hit) -> Hit:
            triangles = scenery.triangles.astype(way.dtype)
            return to_mesh(triangles, visible.start, visible.stop, ray.start, ray.way, hit)

        def on_terrain(hit: Hit) -> Hit:
            return _search_terrain(terrain_of(system, visible.geom), ray.start, ray.way, hit)

        _, so_far = best
        hit = when(ray.kind == PLANE, on_plane, so_far)
        hit = when((ray.kind > HFIELD) & (ray.kind < MESH), on_primitive, hit)
        if MESH in kinds:
            to_bounds = first_crossing(through_box(jnp.full(3, 1.001, way.dtype), ray.start, ray.way))
            hit = when((ray.kind == MESH) & (to_bounds < MISS), on_mesh, hit)
        if HFIELD in kinds:
            hit = when(ray.kind == HFIELD, on_terrain, hit)
        is_better = (hit.distance < so_far.distance) & (tree.geom_bodyid[visible.geom] != body)
        return choose(is_better, (visible.geom, hit), best)

    miss = Hit(distance=jnp.asarray(MISS, way.dtype), part=jnp.int32(0))
    return over(scenery.geoms, try_geom, (jnp.int32(-1), miss))


def cast(system: System, poses: Poses, start: Array, way: Array, body: Index) -> Array:
    """The distance to the nearest geom that is not on `body`, or -1. Only that geom is differentiated."""
    tree, scenery = system.topology, system.topology.sensors.scenery
    assert scenery is not None
    if not len(scenery.geoms):
        return -jnp.ones((), way.dtype)
    geom, hit = _search(*lax.stop_gradient((system, poses, start, way)), body)
    kind, size, start, way = _local_ray(system, poses, jnp.maximum(geom, 0), start, way)
    distance = jnp.where(kind == PLANE, to_plane(size, start, way), to_primitive(kind, size, start, way))
    if len(scenery.triangles):
        corners = scenery.triangles.astype(way.dtype)[jnp.maximum(hit.part, 0)]
        distance = jnp.where(kind == MESH, to_triangle(corners, start, way)[0], distance)

    def on_terrain(_: Array) -> Array:
        terrain = terrain_of(system, jnp.maximum(geom, 0))
        on_top = to_triangle(terrain.triangle(jnp.maximum(hit.part, 0)), start, way)[0]
        on_side = indexed(_terrain_sides(terrain, start, way))[jnp.maximum(-1 - hit.part, 0)]
        return jnp.where(hit.part < 0, on_side, on_top)

    if np.any(tree.geom_type == HFIELD):
        distance = when(kind == HFIELD, on_terrain, distance)
    return jnp.where(geom < 0, -1, distance)
