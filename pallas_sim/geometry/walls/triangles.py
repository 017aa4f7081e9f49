"""The faces of meshes that are nearest to a point, for solvers that keep no list of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.box_tree import BoxTree
from pallas_sim.geometry.distances import from_face, hides
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls.tables import Walls
from pallas_sim.kernels import plain, row, with_row
from pallas_sim.pytree import Struct


class Surface(NamedTuple):
    """A wall's surface, seen from a point."""

    normal: Array  # (d,) towards the point
    distance: Array  # negative inside a solid
    wall: Array
    covers: Array  # whether the point is over a face, rather than beyond its edge


class Triangles(Struct):
    """The faces of all meshes, in the order of their tree."""

    boxes: BoxTree
    corners: Array  # (faces, d, d)
    wall: Array


def surface_of(triangles: Triangles, face: Array, x: Array, overhang: Array | None) -> Surface:
    """With an `overhang`, the face counts as that much wider."""
    corners = Twofold(row(triangles.corners, face))
    (normal, distance), covers = from_face(Twofold(x), corners, 0.0 if overhang is None else overhang)
    return Surface(normal, distance.high, row(triangles.wall, face), covers)


class _Found(NamedTuple):
    face: Array
    normal: Array
    distance: Array


def nearest_faces(
    triangles: Triangles, walls: Walls, x: Array, reach: Array, overhang: Array | None
) -> tuple[Array, Array]:
    """As many faces as can meet in a corner, and their number: each the nearest that no earlier one hides."""
    dim = len(x)
    none = _Found(face=jnp.int32(-1), normal=jnp.zeros_like(x), distance=reach)

    def search(state: tuple[Array, Array, _Found]) -> tuple[Array, Array, _Found]:
        _, count, earlier = state

        def enters(lower: Array, upper: Array, best: _Found) -> Array:
            gap = jnp.maximum(jnp.maximum(lower - x, x - upper), 0)
            return gap @ gap < best.distance**2 + (0 if overhang is None else overhang**2)

        def measure(face: Array, best: _Found) -> _Found:
            normal, distance, wall, covers = surface_of(triangles, face, x, overhang)
            hidden = jax.vmap(hides, (0, 0, None, None, None))(
                earlier.normal, earlier.distance, normal, distance, 1e-3 * reach
            )
            counts = ~(hidden & (earlier.face >= 0)).any() & walls.is_on(wall) & (covers | (overhang is None))
            found = _Found(face=face, normal=normal, distance=distance)
            return jax.tree.map(
                lambda *x: jnp.where(counts & (distance < best.distance), *x), found, plain(best)
            )

        best = plain(triangles.boxes.walk(np.int32(0), np.int32(len(triangles.wall)), enters, measure, none))
        count, earlier = count + (best.face >= 0), with_row(earlier, count, best)
        return (best.face >= 0) & (count < dim), count, earlier

    start = jnp.ones((), bool), jnp.int32(0), jax.tree.map(lambda x: jnp.stack([x] * dim), none)
    _, count, found = lax.while_loop(lambda state: state[0], search, start)
    return found.face, count
