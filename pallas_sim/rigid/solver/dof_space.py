"""The DoFs that one solve covers, with their vectors and their mass matrix: all of them, or one island's.

Vectors are padded with zeros to whole tiles.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import dot
from pallas_sim.kernels import Index, add, get, loop, loop_down, put
from pallas_sim.rigid.constraints import cholesky
from pallas_sim.rigid.model.system import TILE, Topology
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
            parts = [get(out if x is into else x, tile * TILE, size=TILE) for x in vectors]
            return put(out, f(*parts), tile * TILE)

        return loop(0, self.tiles, fill, self._room() if into is None else into)

    def _room(self) -> Array:
        return lax.empty(self.reach.shape, self.mass.dtype)

    def dot(self, a: Array, b: Array) -> Array:
        def accumulate(tile: Index, total: Array) -> Array:
            return total + dot(get(a, tile * TILE, size=TILE), get(b, tile * TILE, size=TILE))

        return loop(0, self.tiles, accumulate, jnp.zeros((), a.dtype))

    def _before(self, i: Index, visit: Callable[[Index, Array], Array], x: Array) -> Array:
        return loop(1, get(self.reach, i) + 1, visit, x)

    def mass_times(self, x: Array) -> Array:
        def row(i: Index, product: Array) -> Array:
            def couple(k: Index, product: Array) -> Array:
                entry = get(self.mass, i, k)
                return add(add(product, entry * get(x, i), i - k), entry * get(x, i - k), i)

            return self._before(i, couple, put(product, get(self.mass, i, 0) * get(x, i), i))

        return loop(0, self.tiles * TILE, row, self._room())

    def mass_solve(self, b: Array) -> Array:
        rows, inverse = self.factor

        def upwards(i: Index, x: Array) -> Array:
            own = get(x, i) * get(inverse, i)
            return self._before(i, lambda k, x: add(x, -get(rows, i, k) * own, i - k), put(x, own, i))

        def downwards(i: Index, x: Array) -> Array:
            return self._before(
                i, lambda k, x: add(x, -get(rows, i, k) * get(inverse, i) * get(x, i - k), i), x
            )

        return loop(0, self.tiles * TILE, downwards, loop_down(self.tiles * TILE, upwards, b))

    def mass_trace(self) -> Array:
        return loop(
            0, self.tiles * TILE, lambda i, s: s + get(self.mass, i, 0), jnp.zeros((), self.mass.dtype)
        )

    def dense_mass(self) -> Array:
        def spread(i: Index, matrix: Array) -> Array:
            own = get(self.mass, i, 0)
            matrix = cholesky.add_entry(matrix, jnp.where(own == 0, 1, own), i, i)
            return self._before(i, lambda k, m: cholesky.add_entry(m, get(self.mass, i, k), i - k, i), matrix)

        return loop(
            0, self.tiles * TILE, spread, cholesky.zeros(len(self.reach), self.mass.dtype, self.tiles)
        )
