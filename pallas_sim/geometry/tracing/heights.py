"""Where a ray meets a height field: its hills, the walls at their rim, or the base below them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ds

from pallas_sim.geometry.terrain import Terrain
from pallas_sim.geometry.tracing.primitives import (
    Crossing,
    Span,
    face_normal,
    first_crossing,
    nearer,
    on_triangle,
    through_box,
)
from pallas_sim.geometry.vectors import TINY, sign
from pallas_sim.kernels import Index, choose, indexed, loop_while, when

_NEAR_WALL, _FAR_WALL, _BASE = -1, -2, -3  # the parts that are no triangles


def _between(low: Array, high: Array, start: Array, way: Array) -> Span:
    """Where the ray is between two heights."""
    pace = 1 / jnp.maximum(abs(way[2]), 1e-12)
    to_low, to_high = ((height - start[2]) * sign(way[2]) * pace for height in (low, high))
    return jnp.minimum(to_low, to_high), jnp.maximum(to_low, to_high)


def _to_base(terrain: Terrain, start: Array, way: Array) -> Array:
    over = through_box(terrain.size[:2], start[:2], way[:2])
    level = _between(-terrain.size[3], jnp.zeros_like(way[2]), start, way)
    return first_crossing((jnp.maximum(over[0], level[0]), jnp.minimum(over[1], level[1])))


class _Walk(NamedTuple):
    cell: Array  # (2,) int32
    reached: Array  # the distance at which the ray comes to that cell
    side: Array  # 1 while the ray is above the ground and -1 while it is below; 0 until that is known
    is_going: Array
    crossing: Crossing


class _Track(NamedTuple):
    """A ray over the grid, in cells from the grid's middle."""

    start: Array  # (2,)
    way: Array  # (2,)


def _height_in_cell(corners: tuple[Array, Array], place: Array) -> Array:
    """`corners` are the heights of two rows of two nodes, and `place` runs from 0 to 1 within the cell."""
    (h00, h10), (h01, h11) = corners
    x, y = place
    return h00 + jnp.where(x > y, x * (h10 - h00) + y * (h11 - h10), y * (h01 - h00) + x * (h11 - h01))


def _over_hills(terrain: Terrain, start: Array, way: Array, span: Span, walk: _Walk) -> _Walk:
    """Follows the ray from cell to cell, until its height above the ground changes sign.

    That height is linear between the cell's edges and its diagonal. A change of sign cannot be missed, so no
    ray slips between two triangles.
    """
    middle = terrain.cells.astype(way.dtype) / 2
    track = _Track(start=start[:2] * (middle / terrain.size[:2]), way=way[:2] * (middle / terrain.size[:2]))
    is_forward = track.way >= 0
    pace = sign(track.way) / jnp.maximum(abs(track.way), 1e-12)
    skew = track.way[0] - track.way[1]
    to_diagonal = sign(skew) / jnp.maximum(abs(skew), 1e-12)
    data, width = indexed(terrain.data), terrain.cells[0] + 1

    def cross_cell(walk: _Walk) -> _Walk:
        first = terrain.address + walk.cell[1] * width + walk.cell[0]
        corners = data[ds(first, 2)], data[ds(first + width, 2)]
        origin = track.start - (walk.cell.astype(way.dtype) - middle)
        walls = jnp.where(track.way == 0, span[1], (is_forward.astype(way.dtype) - origin) * pace)
        near, far = walk.reached, jnp.clip(jnp.min(walls), walk.reached, span[1])
        ridge = jnp.clip((origin[1] - origin[0]) * to_diagonal, near, far)
        gaps = [
            start[2] + t * way[2] - terrain.size[2] * _height_in_cell(corners, origin + t * track.way)
            for t in (near, ridge, far)
        ]
        side = jnp.where(walk.side == 0, sign(gaps[0]), walk.side)
        at_near, at_ridge, at_far = (side * gap for gap in gaps)

        def meet(crossing: Crossing) -> Crossing:
            is_early = (at_near <= 0) | (at_ridge <= 0)
            (t0, gap0), (t1, gap1) = choose(
                is_early, ((near, at_near), (ridge, at_ridge)), ((ridge, at_ridge), (far, at_far))
            )
            distance = t0 + (t1 - t0) * jnp.where(gap0 > 0, gap0 / (gap0 - gap1), 0)
            x, y = origin + (t0 + t1) / 2 * track.way
            part = terrain.part(walk.cell, (x > y).astype(jnp.int32))
            return nearer(crossing, jnp.where((near == span[0]) & (at_near < 0), _NEAR_WALL, part), distance)

        is_met = (at_near <= 0) | (at_ridge <= 0) | (at_far <= 0)
        crosses = jnp.stack([walls[0] <= walls[1], ~(walls[0] <= walls[1])])
        cell = walk.cell + jnp.where(crosses, 2 * is_forward.astype(jnp.int32) - 1, 0)
        is_going = ~is_met & (far < span[1]) & jnp.all((cell >= 0) & (cell < terrain.cells))
        crossing = when(is_met, meet, walk.crossing)
        return _Walk(cell=cell, reached=far, side=side, is_going=is_going, crossing=crossing)

    cell = jnp.floor(track.start + span[0] * track.way + middle).astype(jnp.int32)
    walk = walk._replace(cell=jnp.clip(cell, 0, terrain.cells - 1))
    return loop_while(lambda walk: walk.is_going, cross_cell, walk)


def to_terrain(terrain: Terrain, start: Array, way: Array, crossing: Crossing) -> Crossing:
    """The nearer of `crossing` and the height field."""
    top = terrain.size[2]
    slack = 16 * np.finfo(way.dtype).eps * (abs(start[2]) + top) + TINY  # so that the ray starts in the air
    over = through_box(terrain.size[:2], start[:2], way[:2])
    level = _between(-slack, top + slack, start, way)
    begin = jnp.maximum(jnp.maximum(over[0], level[0]), 0)
    end = jnp.minimum(jnp.minimum(over[1], level[1]), crossing.distance)
    walk = _Walk(
        cell=terrain.cells,
        reached=begin,
        side=((begin > 0) & (begin == over[0])).astype(way.dtype),  # beyond the rim there is only air
        is_going=begin <= end,
        crossing=crossing,
    )
    walk = _over_hills(terrain, start, way, (begin, end), walk)
    crossing = nearer(walk.crossing, _FAR_WALL, over[1], (walk.side < 0) & (begin <= end) & (end == over[1]))
    return nearer(crossing, _BASE, _to_base(terrain, start, way))


def on_terrain(terrain: Terrain, part: Index, start: Array, way: Array) -> tuple[Array, Array]:
    """The distance to a part that the ray meets, and the outward normal there, of any length."""
    on_hills = on_triangle(terrain.triangle(jnp.maximum(part, 0)), start, way)
    near, far = through_box(terrain.size[:2], start[:2], way[:2])
    to_wall = jnp.where(part == _NEAR_WALL, near, far)
    distance = jnp.where(part == _BASE, _to_base(terrain, start, way), to_wall)
    x, y, _, base = terrain.size
    distance = jnp.where(part < 0, distance, 0)
    point = start + distance * way
    height = jnp.where(part == _BASE, point[2] + base / 2, 0)
    normal = face_normal(jnp.stack([x, y, base / 2]), jnp.stack([point[0], point[1], height]))
    return choose(part < 0, (distance, normal), on_hills)
