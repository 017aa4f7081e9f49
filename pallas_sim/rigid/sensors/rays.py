"""Where a ray first meets a geom. Distances are in multiples of the ray's direction."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.colliders.boxes import largest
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
from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, sign, unit
from pallas_sim.kernels import Index, choose, indexed, loop_while, over, when
from pallas_sim.rigid.collision.terrain import Terrain, terrain_of
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID, HFIELD, MESH, PLANE
from pallas_sim.rigid.model.variants import geom_type, shape_number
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
    kind, size = geom_type(system, geom), system.geom_size[geom]
    start, way = seen_from(Shape(pos=pos, mat=mat, size=size), start, way)
    scale = 1 / jnp.where(kind == MESH, jnp.maximum(size, TINY), 1)
    return _LocalRay(kind=kind, size=size, start=start * scale, way=way * scale)


def _search(system: System, poses: Poses, start: Array, way: Array, body: Index) -> tuple[Array, Hit]:
    """The nearest geom that is not on `body`, or -1, and the hit there."""
    tree, scenery = system.topology, system.topology.sensors.scenery
    assert scenery is not None

    def try_geom(geom: Index, best: tuple[Array, Hit]) -> tuple[Array, Hit]:
        ray = _local_ray(system, poses, geom, start, way)
        visible = scenery.shapes[shape_number(system, geom)]

        def on_plane(hit: Hit) -> Hit:
            return nearer(hit, 0, to_plane(ray.size, ray.start, ray.way), True)

        def on_primitive(hit: Hit) -> Hit:
            return nearer(hit, 0, to_primitive(ray.kind, ray.size, ray.start, ray.way), True)

        def on_mesh(hit: Hit) -> Hit:
            triangles = scenery.triangles.astype(way.dtype)
            return to_mesh(triangles, visible.start, visible.stop, ray.start, ray.way, hit)

        def on_terrain(hit: Hit) -> Hit:
            return _search_terrain(terrain_of(system, geom), ray.start, ray.way, hit)

        _, so_far = best
        hit = when(ray.kind == PLANE, on_plane, so_far)
        hit = when((ray.kind > HFIELD) & (ray.kind < MESH), on_primitive, hit)
        if MESH in scenery.kinds:
            to_bounds = first_crossing(through_box(jnp.full(3, 1.001, way.dtype), ray.start, ray.way))
            hit = when((ray.kind == MESH) & (to_bounds < MISS), on_mesh, hit)
        if HFIELD in scenery.kinds:
            hit = when(ray.kind == HFIELD, on_terrain, hit)
        is_better = (
            (hit.distance < so_far.distance) & (tree.geom_bodyid[geom] != body) & (visible.is_visible != 0)
        )
        return choose(is_better, (geom, hit), best)

    miss = Hit(distance=jnp.asarray(MISS, way.dtype), part=jnp.int32(0))
    return over(scenery.geoms, try_geom, (jnp.int32(-1), miss))


def _face_normal(size: Array, point: Array) -> Array:
    """Of the face of a box on which a point lies."""
    return sign(point) * largest(abs(point) - size)


def _primitive_normal(kind: Index, size: Array, point: Array) -> Array:
    """Outwards, and of any length."""
    up = jnp.array([0, 0, 1], size.dtype)
    on_axis = up * jnp.where(kind == CYLINDER, point[2], jnp.clip(point[2], -size[1], size[1]))
    normal = jnp.where((kind == CAPSULE) | (kind == CYLINDER), point - on_axis, point)
    on_cap = (kind == CYLINDER) & (abs(point[2]) - size[1] > unit(point[:2])[1] - size[0])
    normal = jnp.where(on_cap, up * sign(point[2]), normal)
    normal = jnp.where(kind == ELLIPSOID, point / jnp.where(size > TINY, size, 1) ** 2, normal)
    return jnp.where(kind == PLANE, up, jnp.where(kind == BOX, _face_normal(size, point), normal))


def _on_triangle(corners: Array, ray: _LocalRay) -> tuple[Array, Array]:
    a, b, c = corners
    return to_triangle(corners, ray.start, ray.way)[0], cross(b - a, c - a)


def _on_terrain(terrain: Terrain, part: Index, ray: _LocalRay) -> tuple[Array, Array]:
    on_top = _on_triangle(terrain.triangle(jnp.maximum(part, 0)), ray)
    distance = indexed(_terrain_sides(terrain, ray.start, ray.way))[jnp.maximum(-1 - part, 0)]
    x, y, top, base = terrain.size
    height = jnp.where(part == -3, -base, top)
    middle = jnp.array([0, 0, 1], x.dtype) * height / 2
    normal = _face_normal(jnp.stack([x, y, abs(height) / 2]), ray.start + distance * ray.way - middle)
    normal = jnp.append(normal[:2], jnp.where(part == -3, normal[2], abs(normal[2])))  # hills end on the base
    return choose(part < 0, (distance, normal), on_top)


def cast(system: System, poses: Poses, start: Array, way: Array, body: Index) -> tuple[Array, Array]:
    """The distance to the nearest geom that is not on `body`, or -1, and the outward normal there.

    Only that geom is differentiated.
    """
    scenery = system.topology.sensors.scenery
    assert scenery is not None
    if not len(scenery.geoms):
        return -jnp.ones((), way.dtype), jnp.zeros_like(way)
    found, hit = _search(*lax.stop_gradient((system, poses, start, way)), body)
    geom = jnp.maximum(found, 0)
    kind, size, start, way = ray = _local_ray(system, poses, geom, start, way)
    distance = jnp.where(kind == PLANE, to_plane(size, start, way), to_primitive(kind, size, start, way))
    met = distance, _primitive_normal(kind, size, start + jnp.where(distance < MISS, distance, 0) * way)
    if len(scenery.triangles):
        corners = scenery.triangles.astype(way.dtype)[jnp.where(kind == MESH, hit.part, 0)]
        distance, normal = _on_triangle(corners, ray)
        met = choose(kind == MESH, (distance, normal / jnp.where(size > TINY, size, 1)), met)
    if HFIELD in scenery.kinds:
        met = when(kind == HFIELD, lambda _: _on_terrain(terrain_of(system, geom), hit.part, ray), met)
    distance, normal = met
    return jnp.where(found < 0, -1, distance), matvec(geom_frame(system, poses, geom)[1], unit(normal)[0])
