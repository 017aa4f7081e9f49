"""The first shape that one ray meets. These run inside a kernel, and have no derivatives."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.tracing.heights import to_terrain
from pallas_sim.geometry.tracing.primitives import (
    BALLS,
    HFIELD,
    MESH,
    MISS,
    NOTHING,
    PLANE,
    Crossing,
    RayFrame,
    first_crossing,
    nearer,
    through_ellipsoid,
    through_solid,
    to_plane,
)
from pallas_sim.geometry.tracing.scene import Scene, Shapes, seen_from
from pallas_sim.geometry.tracing.trees import leaves_for, walk
from pallas_sim.kernels import Index, choose, loop, plain, row, when

Sees = Callable[[Array], Array]  # whether a ray can meet the shape of this label


class Hit(NamedTuple):
    distance: Array  # in multiples of the ray's direction; the ray's limit for a miss
    shape: Array  # () int32, for `Scene.shape`, or -1 for a miss
    label: Array  # () int32, the shape's, or -1 for a miss
    part: Array  # () int32: the place of a triangle or a ball in its forest, or a part of a height field


def first_hit(
    scene: Scene,
    start: Array,
    way: Array,
    limit: Array | float = MISS,
    sees: Sees | None = None,
    any_will_do: Array | bool = False,
) -> Hit:
    """The nearest shape before `limit`. If any will do, the search ends at once, with a distance of -1."""
    is_finite = jnp.isfinite(jnp.sum(start + way))
    limit = jnp.where(is_finite, jnp.minimum(jnp.asarray(limit, way.dtype), MISS), -1)
    scene, start, way, limit = lax.stop_gradient(plain((scene, start, way, limit)))

    def try_shape(k: Index, best: Hit) -> Hit:
        shape = scene.shape(k)
        is_seen = True if sees is None else sees(shape.label)
        # A little beyond the best so far, so that a tie is found.
        reach = best.distance * (1 + 2 * np.finfo(way.dtype).eps)
        none = Crossing(distance=reach, part=jnp.int32(0))
        distance, part = _cross(scene, shape, is_seen, any_will_do, *seen_from(shape, start, way), none)
        is_tied = (distance == best.distance) & (shape.label < best.label)
        own = Hit(distance=_ended(distance, any_will_do), shape=jnp.int32(k), label=shape.label, part=part)
        return choose((distance < reach) & ((distance < best.distance) | is_tied), own, best)

    miss = Hit(distance=limit, shape=jnp.int32(-1), label=jnp.int32(-1), part=jnp.int32(0))
    if scene.trees is not None:
        return _through_trees(scene, start, way, try_shape, miss)
    count = scene.shared + scene.own
    return try_shape(jnp.int32(0), miss) if count == 1 else loop(0, count, try_shape, miss)


def is_blocked(
    scene: Scene, start: Array, way: Array, limit: Array | float = MISS, sees: Sees | None = None
) -> Array:
    """Whether the ray meets anything before `limit`."""
    return first_hit(scene, start, way, limit, sees, any_will_do=True).shape >= 0


def _ended(distance: Array, any_will_do: Array | bool) -> Array:
    return distance if any_will_do is False else jnp.where(any_will_do, -1, distance)


class _Tree(NamedTuple):
    first_row: Index
    leaves: Index
    first_leaf: Index
    start: Array  # the ray's, counted as the tree's boxes are


def _through_trees(
    scene: Scene, start: Array, way: Array, try_shape: Callable[[Array, Hit], Hit], best: Hit
) -> Hit:
    trees = scene.trees
    assert trees is not None
    before, each = (leaves_for(count) if count else 0 for count in (scene.shared, scene.own))
    in_world = start if scene.anchor is None else start + scene.anchor
    shared = _Tree(first_row=np.int32(0), leaves=np.int32(before), first_leaf=np.int32(0), start=in_world)
    shared = shared if trees.used is None else shared._replace(leaves=trees.used)
    own_row = before + each * scene.world if scene.own else before
    own = _Tree(first_row=own_row, leaves=np.int32(each), first_leaf=np.int32(before), start=start)

    def through(tree: _Tree, best: Hit) -> Hit:
        def visit(leaf: Array, best: Hit) -> Hit:
            return try_shape(jnp.maximum(row(trees.leaves, tree.first_leaf + leaf), 0), best)

        return walk(trees.boxes, tree.first_row, tree.leaves, tree.start, way, visit, best)

    if scene.shared and scene.own:  # a loop, so that the code is there only once
        return loop(0, 2, lambda k, best: through(choose(k == 0, shared, own), best), best)
    return through(own if scene.own else shared, best)


def _cross(
    scene: Scene,
    shape: Shapes,
    is_seen: Array | bool,
    any_will_do: Array | bool,
    start: Array,
    way: Array,
    crossing: Crossing,
) -> Crossing:
    """The nearer of `crossing` and a shape, for a ray in its frame."""
    is_one_sided = False if shape.is_one_sided is None else shape.is_one_sided != 0

    def of_kind(kind: int, crossing: Crossing) -> Crossing:
        if kind == PLANE:
            return nearer(crossing, 0, to_plane(shape.size, start, way))
        if kind == HFIELD:
            return to_terrain(scene.terrain(shape.source), start, way, crossing)
        if kind in (MESH, BALLS):
            return in_forest(kind, start / shape.size, way / shape.size, crossing)
        return nearer(crossing, 0, first_crossing(through_solid(kind, shape.size, start, way), is_one_sided))

    def in_forest(kind: int, start: Array, way: Array, crossing: Crossing) -> Crossing:
        forest, frame = scene.meshes if kind == MESH else scene.balls, RayFrame.along(start, way)
        assert forest is not None

        def meet(part: Array, item: Array, crossing: Crossing) -> Crossing:
            if kind == MESH:
                distance, meets = frame.to_triangle(item, is_one_sided)
            else:
                distance = first_crossing(through_ellipsoid(item[3], start - item[:3], way))
                meets = distance < MISS
            own = Crossing(distance=_ended(distance, any_will_do), part=part)
            return choose(meets & (distance < crossing.distance), own, crossing)

        return forest.search(shape.source, start, way, meet, crossing)

    for kind in scene.kinds:
        if kind != NOTHING:
            is_kind = jnp.asarray((shape.kind == kind) & is_seen)
            crossing = when(is_kind, functools.partial(of_kind, kind), crossing)
    return crossing
