"""The DoFs that one solve covers, with their vectors and their mass matrix: all of them, or one island's.

Vectors are padded with zeros to whole tiles.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import dot
from pallas_sim.kernels import Index, empty, loop, loop_down
from pallas_sim.rigid.constraints import cholesky
from pallas_sim.rigid.constraints.cholesky import in_tile
from pallas_sim.rigid.model.topology import TILE, Topology
from pallas_sim.rigid.smooth import inertia


class Whole(NamedTuple):
    tree: Topology
    mass: Array
    factor: inertia.Factor
    tiles: None = None

    def map(self, f: Callable[..., Array], *vectors: Array, into: Array | None = None) -> Array:
        """An elementwise function. Its result may take the memory of `into`."""
        return f(*vectors)

    def dot(self, a: Array, b: Array) -> Array:
        return dot(a, b)

    def mass_times(self, x: Array) -> Array:
        return inertia.multiply(self.tree, self.mass, x)

    def mass_solve(self, b: Array) -> Array:
        return inertia.back_solve_together(self.tree, self.factor, b)

    def mass_trace(self) -> Array:
        return inertia.trace(self.tree, self.mass)

    def dense_mass(self) -> Array:
        return cholesky.from_sparse(self.tree, self.mass)


class Island(NamedTuple):
    """Arrays have room for all DoFs, but only the first `tiles` are touched, so the cost is the island's.

    Matrices are stored by diagonals: entry (i, k) couples DoF i with DoF i - k, for k up to `reach[i]`.
    """

    tiles: Array  # () int32, the same in all lanes
    reach: Array  # (n,) int32
    mass: Array  # (n, DoFs of the largest tree); zero in the padding
    factor: inertia.Factor

    def map(self, f: Callable[..., Array], *vectors: Array, into: Array | None = None) -> Array:
        def fill(tile: Index, out: Array) -> Array:
            parts = [(out if x is into else x)[in_tile(tile)] for x in vectors]
            return out.at[in_tile(tile)].set(f(*parts))

        return loop(0, self.tiles, fill, self._room() if into is None else into)

    def _room(self) -> Array:
        return empty(self.reach.shape, self.mass.dtype)

    def dot(self, a: Array, b: Array) -> Array:
        def accumulate(tile: Index, total: Array) -> Array:
            return total + dot(a[in_tile(tile)], b[in_tile(tile)])

        return loop(0, self.tiles, accumulate, jnp.zeros((), a.dtype))

    def _over_diagonals(self, i: Index, visit: Callable[[Index, Array], Array], x: Array) -> Array:
        """Runs `x = visit(k, x)` for each DoF i - k that is coupled with DoF i."""
        return loop(1, self.reach[i] + 1, visit, x)

    def mass_times(self, x: Array) -> Array:
        def add_row(i: Index, product: Array) -> Array:
            def couple(k: Index, product: Array) -> Array:
                entry = self.mass[i, k]
                return product.at[i - k].add(entry * x[i]).at[i].add(entry * x[i - k])

            return self._over_diagonals(i, couple, product.at[i].set(self.mass[i, 0] * x[i]))

        return loop(0, self.tiles * TILE, add_row, self._room())

    def mass_solve(self, b: Array) -> Array:
        rows, inverse = self.factor

        def upwards(i: Index, x: Array) -> Array:
            own = x[i] * inverse[i]
            return self._over_diagonals(i, lambda k, x: x.at[i - k].add(-rows[i, k] * own), x.at[i].set(own))

        def downwards(i: Index, x: Array) -> Array:
            return self._over_diagonals(i, lambda k, x: x.at[i].add(-rows[i, k] * inverse[i] * x[i - k]), x)

        return loop(0, self.tiles * TILE, downwards, loop_down(self.tiles * TILE, upwards, b))

    def mass_trace(self) -> Array:
        zero = jnp.zeros((), self.mass.dtype)
        return loop(0, self.tiles * TILE, lambda i, total: total + self.mass[i, 0], zero)

    def dense_mass(self) -> Array:
        def spread_row(i: Index, matrix: Array) -> Array:
            def spread(k: Index, matrix: Array) -> Array:
                return cholesky.add_entry(matrix, self.mass[i, k], i - k, i)

            own = self.mass[i, 0]
            matrix = cholesky.add_entry(matrix, jnp.where(own == 0, 1, own), i, i)
            return self._over_diagonals(i, spread, matrix)

        zeros = cholesky.zeros(len(self.reach), self.mass.dtype, self.tiles)
        return loop(0, self.tiles * TILE, spread_row, zeros)
