"""What a ray finds where it has hit. Derivatives come from here, and so from the one shape that was hit."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.tracing.heights import on_terrain
from pallas_sim.geometry.tracing.primitives import (
    BALLS,
    HFIELD,
    MESH,
    PLANE,
    SOLIDS,
    first_crossing,
    on_triangle,
    solid_normal,
    through_ellipsoid,
    to_plane,
    to_solid,
)
from pallas_sim.geometry.tracing.scene import Scene, Shapes, seen_from
from pallas_sim.geometry.tracing.search import Hit
from pallas_sim.geometry.tracing.trees import Forest
from pallas_sim.geometry.vectors import cross, dot, matvec, ratio, unit_or
from pallas_sim.kernels import choose, plain, row, when, with_tangent


class Surface(NamedTuple):
    """For a miss, the label is -1, the distance and the normals are zero, and the rest means nothing."""

    distance: Array
    normal: Array  # (3,) a unit vector in the world: outward, or to the front of a triangle
    label: Array  # () int32; this and the next three are the shape's
    kind: Array
    size: Array
    mat: Array
    local_point: Array  # (3,) in the shape's frame
    local_normal: Array  # (3,) likewise
    part: Array  # () int32: the triangle or the ball, counted through the lists that its forest was given
    weights: Array  # (3,) of a triangle's corners at the point


class _Patch(NamedTuple):
    distance: Array
    normal: Array  # of any length
    part: Array
    weights: Array


def surface_at(scene: Scene, hit: Hit, start: Array, way: Array) -> Surface:
    """The distance is that of `hit`. It is worked out again only for its derivative."""
    scene = plain(scene)
    shape, is_hit = scene.shape(jnp.maximum(hit.shape, 0)), hit.shape >= 0
    start, way = seen_from(shape, start, way)
    found = jnp.where(is_hit, hit.distance, 0)
    patch = _patch(scene, shape, hit._replace(distance=found), start, way)
    distance = with_tangent(found, jnp.where(is_hit, patch.distance, 0))
    normal = jnp.where(is_hit, _direction(patch.normal), 0)
    return Surface(
        distance=distance,
        normal=matvec(shape.mat, normal),
        label=hit.label,
        kind=jnp.asarray(shape.kind),
        size=shape.size,
        mat=shape.mat,
        local_point=start + distance * way,
        local_normal=normal,
        part=patch.part,
        weights=patch.weights,
    )


def _direction(normal: Array) -> Array:
    """The normal of a tiny triangle is too short to be squared."""
    longest = jnp.max(abs(normal))
    return unit_or(normal * with_tangent(ratio(1.0, longest), 0 * longest), 0)[0]


def _patch(scene: Scene, shape: Shapes, hit: Hit, start: Array, way: Array) -> _Patch:
    up = jnp.array([0, 0, 1], way.dtype)
    patch = _Patch(distance=hit.distance, normal=up, part=jnp.int32(0), weights=jnp.zeros_like(way))
    if PLANE in scene.kinds:
        patch = patch._replace(distance=to_plane(0 * shape.size, start, way))
    if solids := tuple(kind for kind in scene.kinds if kind in SOLIDS):
        distance = with_tangent(hit.distance, to_solid(shape.kind, shape.size, start, way, solids))
        normal = solid_normal(shape.kind, shape.size, start + distance * way)
        is_solid = (shape.kind >= SOLIDS[0]) & (shape.kind <= SOLIDS[-1])
        patch = choose(is_solid, patch._replace(distance=distance, normal=normal), patch)

    def of_terrain(patch: _Patch) -> _Patch:
        distance, normal = on_terrain(scene.terrain(shape.source), hit.part, start, way)
        return patch._replace(distance=distance, normal=normal)

    # The branches also keep what another kind of shape would make of these numbers out of the derivatives.
    branches = {
        HFIELD: of_terrain,
        MESH: lambda _: _on_mesh(scene.meshes, hit, shape.size, start, way),
        BALLS: lambda _: _on_ball(scene.balls, hit, shape.size, start, way),
    }
    for kind, branch in branches.items():
        if kind in scene.kinds:
            patch = when((shape.kind == kind) & (hit.shape >= 0), branch, patch)
    return patch


def _on_mesh(meshes: Forest | None, hit: Hit, stretch: Array, start: Array, way: Array) -> _Patch:
    assert meshes is not None
    corners = row(meshes.items, hit.part).astype(way.dtype) * stretch[None]
    distance, normal = on_triangle(corners, start, way)
    a, b, c = corners - (start + hit.distance * way)[None]
    facing = _direction(normal)
    areas = jnp.stack([jnp.maximum(dot(cross(p, q), facing), 0) for p, q in ((b, c), (c, a), (a, b))])
    part = row(meshes.numbers, hit.part)
    return _Patch(distance=distance, normal=normal, part=part, weights=ratio(areas, areas.sum()))


def _on_ball(balls: Forest | None, hit: Hit, stretch: Array, start: Array, way: Array) -> _Patch:
    assert balls is not None
    ball = row(balls.items, hit.part).astype(way.dtype)
    start, way = start / stretch - ball[:3], way / stretch
    distance = with_tangent(hit.distance, first_crossing(through_ellipsoid(ball[3], start, way)))
    normal = (start + distance * way) / stretch
    part = row(balls.numbers, hit.part)
    return _Patch(distance=distance, normal=normal, part=part, weights=jnp.zeros_like(way))
