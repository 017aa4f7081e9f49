"""A mesh's furthest point in a direction by one lookup, with a bound on how much further the true one is."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import vecmat
from pallas_sim.kernels import Table, when
from pallas_sim.rigid.collision.convex.solids import Solid, guide_cell, support
from pallas_sim.rigid.model.tables import MESH, table
from pallas_sim.rigid.model.topology import Topology


def _shortfalls(vertices: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """(6, cells, cells): the most that any vertex is beyond each cell's guess, over that cell of the cube.

    That amount is convex in the direction, so it is largest at one of the cell's corners.
    """
    edges = np.linspace(-1, 1, guesses.shape[1] + 1)
    shortfalls = np.zeros(guesses.shape[:-1])
    for side, (axis, major) in enumerate(itertools.product(range(3), (1, -1))):
        ways = np.roll(
            np.stack(np.broadcast_arrays(major, edges[:, None], edges[None]), axis=-1), axis, axis=-1
        )
        furthest = np.stack([(row @ vertices.T).max(axis=-1) for row in ways])
        for corner in itertools.product((slice(None, -1), slice(1, None)), repeat=2):
            beyond = furthest[corner] - np.sum(ways[corner] * guesses[side], axis=-1)
            shortfalls[side] = np.maximum(shortfalls[side], beyond)
    return shortfalls


@functools.lru_cache(maxsize=8)
def estimates_of(topology: Topology) -> Table:
    """For each cell of `Hulls.guide`: its vertex, and its shortfall."""
    if (hulls := topology.hulls) is None:
        return table(np.zeros((1, 4)), float)
    estimates = np.pad(np.asarray(hulls.vertices[hulls.guide]), ((0, 0), (0, 1)))
    source, done = topology.source, {0}  # the address of every shape that has no map
    for cube_map, mesh, size in zip(hulls.geom_guide, source.shapes("geom_dataid"), hulls.loaded_size):
        if cube_map.address not in done:
            done.add(cube_map.address)
            own = estimates[cube_map.address :][: 6 * cube_map.cells**2]
            guesses = own[:, :3].reshape(6, cube_map.cells, cube_map.cells, 3)
            own[:, 3] = _shortfalls(source.vertices_of(mesh) / np.asarray(size)[None], guesses).ravel()
    return table(estimates, float)


def estimate_support(estimates: Table, solid: Solid, direction: Array) -> tuple[Array, Array]:
    """A point of the core, and the most by which another can be further in the direction."""

    def look_up(_: tuple[Array, Array]) -> tuple[Array, Array]:
        way = vecmat(direction, solid.place.axes)
        estimate = estimates[guide_cell(solid.hulls, solid.geom, way)]
        return solid.place.at(estimate[:3]), estimate[3] * jnp.max(jnp.abs(way))

    def compute(_: tuple[Array, Array]) -> tuple[Array, Array]:
        return support(solid._replace(kinds=solid.kinds - {MESH}), direction)[0], jnp.zeros(
            (), direction.dtype
        )

    found = direction, jnp.zeros((), direction.dtype)
    if MESH not in solid.kinds:
        return compute(found)
    if solid.kinds == {MESH}:
        return look_up(found)
    return when(solid.kind == MESH, look_up, when(solid.kind != MESH, compute, found))
