"""Where a ray first meets a geom. Distances are in multiples of the ray's direction."""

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
from pallas_sim.kernels import Index, choose, get, loop_while, over, when
from pallas_sim.rigid.collision.terrain import Terrain, terrain_of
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
    hit, begin = nearer(hit, -3, to_base, True), jnp.maximum(enter, 0)
    cell = terrain.cell_at(start + begin * way)
    forward, pace = way[:2] >= 0, 1 / jnp.maximum(jnp.abs(way[:2]), 1e-12)

    def going(carry: tuple[Array, Array, Hit]) -> Array:
        cell, reached, hit = carry
        return jnp.all((cell >= 0) & (cell < terrain.cells)) & (reached <= leave) & (reached < hit[0])

    def visit(carry: tuple[Array, Array, Hit]) -> tuple[Array, Array, Hit]:
        cell, _, hit = carry
        for half in range(2):
            part = terrain.part(cell, half)
            hit = nearer(hit, part, *to_triangle(terrain.triangle(part), start, way))
        walls = (terrain.ground(cell + forward) - start[:2]) * sign(way[:2]) * pace
        crosses = jnp.stack([walls[0] <= walls[1], ~(walls[0] <= walls[1])])
        return cell + jnp.where(crosses, 2 * forward.astype(jnp.int32) - 1, 0), jnp.min(walls), hit

    return loop_while(going, visit, (cell, begin, hit))[2]


def _local_ray(system: System, poses: Poses, geom: Index, start: Array, way: Array) -> tuple[Array, ...]:
    shape = Shape(*geom_frame(system, poses, geom), get(system.geom_size, geom))
    kind = get(system.topology.geom_type, geom)
    scale = 1 / jnp.where(kind == MESH, jnp.maximum(shape.size, TINY), 1)
    return kind, shape.size, *(x * scale for x in seen_from(shape, start, way))


def _search(system: System, poses: Poses, start: Array, way: Array, body: Index) -> tuple[Array, Hit]:
    tree, scenery = system.topology, system.topology.sensors.scenery
    assert scenery is not None
    kinds = set(tree.geom_type[scenery.geoms[:, 0]].tolist())

    def try_geom(geom: Index, first: Index, stop: Index, best: tuple[Array, Hit]) -> tuple[Array, Hit]:
        kind, size, *ray = _local_ray(system, poses, geom, start, way)
        hit = when(kind == PLANE, lambda hit: nearer(hit, 0, to_plane(size, *ray), True), best[1])
        hit = when(
            (kind > HFIELD) & (kind < MESH),
            lambda h: nearer(h, 0, to_primitive(kind, size, *ray), True),
            hit,
        )
        if MESH in kinds:
            near = (kind == MESH) & (first_crossing(through_box(jnp.full(3, 1.001, size.dtype), *ray)) < MISS)
            triangles = scenery.triangles.astype(way.dtype)
            first, stop = get(scenery.clumps, first)[0], get(scenery.clumps, jnp.maximum(stop - 1, 0))[1]
            hit = when(near, lambda hit: to_mesh(triangles, first, stop, ray[0], ray[1], hit), hit)
        if HFIELD in kinds:
            hit = when(
                kind == HFIELD, lambda h: _search_terrain(terrain_of(system, geom), ray[0], ray[1], h), hit
            )
        return choose((hit[0] < best[1][0]) & (get(tree.geom_bodyid, geom) != body), (geom, hit), best)

    return over(scenery.geoms, try_geom, (jnp.int32(-1), (jnp.asarray(MISS, way.dtype), jnp.int32(0))))


def cast(system: System, poses: Poses, start: Array, way: Array, body: Index) -> Array:
    """The distance to the nearest geom that is not on `body`, or -1. Only that geom is differentiated."""
    tree, scenery = system.topology, system.topology.sensors.scenery
    assert scenery is not None
    if not len(scenery.geoms):
        return -jnp.ones((), way.dtype)
    geom, (_, part) = _search(*lax.stop_gradient((system, poses, start, way)), body)
    kind, size, *ray = _local_ray(system, poses, jnp.maximum(geom, 0), start, way)
    distance = jnp.where(kind == PLANE, to_plane(size, *ray), to_primitive(kind, size, *ray))
    if len(scenery.triangles):
        corners = get(scenery.triangles.astype(way.dtype), jnp.maximum(part, 0))
        distance = jnp.where(kind == MESH, to_triangle(corners, *ray)[0], distance)
    if np.any(tree.geom_type == HFIELD):

        def on_terrain(_: Array) -> Array:
            terrain = terrain_of(system, jnp.maximum(geom, 0))
            on_top = to_triangle(terrain.triangle(jnp.maximum(part, 0)), *ray)[0]
            return jnp.where(part < 0, get(_terrain_sides(terrain, *ray), jnp.maximum(-1 - part, 0)), on_top)

        distance = when(kind == HFIELD, on_terrain, distance)
    return jnp.where(geom < 0, -1, distance)
