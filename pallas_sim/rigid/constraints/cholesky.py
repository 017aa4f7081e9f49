"""Dense Cholesky factorisation, H = U^T U, in tiles whose accumulators stay in registers.

A matrix is stored as panels of TILE columns, one below another, so that the inner loop reads two runs of
memory. Each panel ends with the diagonal, as only the upper triangle is used. The factor keeps the
reciprocals of its diagonal.
"""

import math

import jax.numpy as jnp
from jax import Array, ds, lax

from pallas_sim.geometry.vectors import matvec, outer, vecmat
from pallas_sim.kernels import CholeskySolve, Index, empty, loop, loop_down, together
from pallas_sim.rigid.model.topology import MOST_NUMBERS, TILE, Topology


def top(panel: Index) -> Index:
    """Where a panel begins."""
    return TILE // 2 * panel * (panel + 1)


def _place(row: Index, column: Index) -> tuple[Index, Index]:
    return top(lax.div(column, jnp.int32(TILE))) + row, lax.rem(column, jnp.int32(TILE))


def _tiles_of(matrix: Array) -> int:
    return math.isqrt(2 * len(matrix) // TILE)


def add_entry(matrix: Array, value: Array, row: Index, column: Index) -> Array:
    return matrix.at[_place(row, column)].add(value)


def in_tile(tile: Index) -> Index:
    """The rows or the entries of a vector that belong to a tile."""
    return ds(tile * TILE, TILE)


def _at_tile(row: Index, column: Index) -> Index:
    return ds(top(column) + row * TILE, TILE)


def _tile(matrix: Array, row: Index, column: Index) -> Array:
    return matrix[_at_tile(row, column)]


def zeros(n: int, dtype: jnp.dtype, tiles: Index) -> Array:
    """Room for a matrix of n rows, of which the first `tiles` tiles are zero."""
    if n * n > MOST_NUMBERS:
        raise ValueError(
            f"Newton and gradients take up to {math.isqrt(MOST_NUMBERS) // TILE * TILE} DoFs, but the "
            f'scene has about {n}; step it with solver="cg", or split it into several environments'
        )

    def clear(tile: Index, matrix: Array) -> Array:
        return matrix.at[in_tile(tile)].set(jnp.zeros((TILE, TILE), dtype))

    return loop(0, tiles * (tiles + 1) // 2, clear, empty((top(n // TILE), TILE), dtype))


def from_sparse(tree: Topology, sparse: Array) -> Array:
    """A matrix in the mass matrix's layout, padded to whole tiles with the identity."""

    def spread_row(dof: Index, matrix: Array) -> Array:
        def spread(level: Index, matrix: Array) -> Array:
            return matrix.at[_place(tree.dof_path[dof, level], dof)].set(sparse[dof, level])

        return loop(0, tree.dof_depth[dof] + 1, spread, matrix)

    n = tree.padded_nv
    matrix = zeros(n, sparse.dtype, n // TILE)
    for k in range(tree.nv, n):
        matrix = matrix.at[top(k // TILE) + k, k % TILE].set(1)
    return loop(0, tree.nv, spread_row, matrix)


def factorize(matrix: Array, tiles: Index | None = None) -> Array:
    """With `tiles`, only that leading part of the matrix counts."""
    tiles = _tiles_of(matrix) if tiles is None else tiles

    def remainder(factor: Array, row: Index, column: Index) -> Array:
        first, second = top(row), top(column)

        def subtract(k: Index, tile: Array) -> Array:
            return tile - outer(factor[first + k], factor[second + k])

        return loop(0, row * TILE, subtract, _tile(matrix, row, column))

    def eliminate(row: Index, factor: Array) -> Array:
        corner = _factor_tile(remainder(factor, row, row), _tile(matrix, row, row))
        factor = factor.at[_at_tile(row, row)].set(corner)

        def beside(column: Index, factor: Array) -> Array:
            tile = remainder(factor, row, column)
            return factor.at[_at_tile(row, column)].set(_solve_lower(_tile(factor, row, row), tile))

        return loop(row + 1, tiles, beside, factor)

    return loop(0, tiles, eliminate, empty(matrix.shape, matrix.dtype))


def _factor_tile(tile: Array, original: Array) -> Array:
    rest = list(tile)
    rows = []
    for k in range(TILE):
        # A pivot lost to rounding is replaced by the size of that rounding.
        scale = lax.rsqrt(jnp.maximum(rest[k][k], jnp.finfo(tile.dtype).eps * jnp.abs(original[k, k])))
        row = rest[k] * scale
        rest[k + 1 :] = [rest[i] - row[i] * row for i in range(k + 1, TILE)]
        rows.append(jnp.concatenate([jnp.zeros(k, tile.dtype), scale[None], row[k + 1 :]]))
    return jnp.stack(rows)


def _solve_lower(corner: Array, b: Array) -> Array:
    """Solves corner^T x = b, for a vector or for each column of a tile."""
    x = list(b)
    for k in range(TILE):
        x[k] = x[k] * corner[k, k]
        x[k + 1 :] = [x[i] - corner[k, i] * x[k] for i in range(k + 1, TILE)]
    return jnp.stack(x)


def _solve_upper(corner: Array, b: Array) -> Array:
    x = list(b)
    for k in reversed(range(TILE)):
        x[k] = x[k] * corner[k, k]
        x[:k] = [x[i] - corner[i, k] * x[k] for i in range(k)]
    return jnp.stack(x)


def solve(factor: Array, b: Array, tiles: Index | None = None) -> Array:
    tiles = _tiles_of(factor) if tiles is None else tiles

    def forwards(k: Index, x: Array) -> Array:
        def subtract(i: Index, rest: Array) -> Array:
            return rest - vecmat(x[in_tile(i)], _tile(factor, i, k))

        rest = loop(0, k, subtract, x[in_tile(k)])
        return x.at[in_tile(k)].set(_solve_lower(_tile(factor, k, k), rest))

    def backwards(k: Index, x: Array) -> Array:
        def subtract(i: Index, rest: Array) -> Array:
            return rest - matvec(_tile(factor, k, i), x[in_tile(i)])

        rest = loop(k + 1, tiles, subtract, x[in_tile(k)])
        return x.at[in_tile(k)].set(_solve_upper(_tile(factor, k, k), rest))

    return loop_down(tiles, backwards, loop(0, tiles, forwards, b))


def solve_once(matrix: Array, b: Array, tiles: Index | None = None) -> Array:
    """For a matrix that is not yet factorised. On a GPU a warp may do this, with the factor in registers."""

    def alone(matrix: Array, b: Array) -> Array:
        return solve(factorize(matrix, tiles), b, tiles)

    return together(CholeskySolve(len(b), TILE), alone, matrix, b) if tiles is None else alone(matrix, b)
