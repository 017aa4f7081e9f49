"""Factorisations and solves, a row at a time. Results, those of failures included, are LAPACK's."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.compiler.rewrites.loops import loop, row_at, with_row_at

_UNROLLED_ROWS = 8


def _loop_for(*sizes: int) -> Callable[..., Any]:
    return functools.partial(loop, unroll=max(sizes) <= _UNROLLED_ROWS)


@functools.partial(jnp.vectorize, signature="(n,n)->(n,n)")
def _cholesky(a: Array) -> Array:
    repeat, columns = _loop_for(len(a)), np.arange(len(a), dtype=np.int32)

    def eliminate(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        upper, definite = state
        row = row_at(upper, j)
        root = lax.sqrt(row_at(row, j))
        row = jnp.where(columns > j, row * (1 / root), jnp.where(columns == j, root, 0))
        upper = repeat(
            j + 1, len(a), lambda k, u: with_row_at(u, k, row_at(u, k) - row_at(row, k) * row), upper
        )
        return with_row_at(upper, j, row), definite & (root > 0)

    upper, definite = repeat(0, len(a), eliminate, (a.T, jnp.array(True)))
    return jnp.where(definite, upper.T, np.nan)


def _exchanged(x: Array, j: Any, other: Array, repeat: Callable[..., Any]) -> tuple[Array, Array]:
    """Takes row `other`, which is j or later, out of x and leaves row j there. Selects beat gathers here."""

    def visit(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, taken = state
        row = row_at(x, k)
        return with_row_at(x, k, jnp.where(other == k, taken, row)), jnp.where(other == k, row, taken)

    return repeat(j + 1, len(x), visit, (x, row_at(x, j)))


def _permutation(pivots: Array, *, permutation_size: int) -> Array:
    def one(pivots: Array) -> Array:
        def exchange(j: Any, order: Array) -> Array:
            other = row_at(pivots, j)
            return with_row_at(with_row_at(order, j, row_at(order, other)), other, row_at(order, j))

        start = jnp.arange(permutation_size, dtype=np.int32)
        return _loop_for(permutation_size)(0, len(pivots), exchange, start)

    return jnp.vectorize(one, signature="(k)->(n)")(pivots)


@functools.partial(jnp.vectorize, signature="(m,n)->(m,n),(k),(m)")
def _lu(a: Array) -> tuple[Array, Array, Array]:
    repeat, (rows, columns) = _loop_for(*a.shape), (np.arange(n, dtype=np.int32) for n in a.shape)

    def eliminate(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, pivots = state
        largest = lax.argmax(jnp.where(rows >= j, abs(row_at(a.T, j)), -1), 0, np.int32)
        a, top = _exchanged(a, j, largest, repeat)
        pivot = jnp.where(row_at(top, j) == 0, 1, row_at(top, j))

        def subtract(k: Any, a: Array) -> Array:
            row = row_at(a, k)
            factor = row_at(row, j) / pivot
            return with_row_at(
                a, k, jnp.where(columns > j, row - factor * top, jnp.where(columns == j, factor, row))
            )

        return repeat(j + 1, len(a), subtract, with_row_at(a, j, top)), with_row_at(pivots, j, largest)

    factors, pivots = repeat(0, min(a.shape), eliminate, (a, jnp.zeros(min(a.shape), np.int32)))
    return factors, pivots, _permutation(pivots, permutation_size=len(a))


def _substitute(a: Array, b: Array, *, unit_diagonal: bool) -> Array:
    """Solves a x = b for a lower triangular a."""
    repeat = _loop_for(*b.shape)

    def solve_row(i: Any, x: Array) -> Array:
        weights = row_at(a, i)
        row = repeat(0, i, lambda k, rest: rest - row_at(weights, k) * row_at(x, k), row_at(x, i))
        return with_row_at(x, i, row if unit_diagonal else row / row_at(weights, i))

    return repeat(0, len(a), solve_row, b)


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Array:
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    solve = jnp.vectorize(
        functools.partial(_substitute, unit_diagonal=unit_diagonal), signature="(n,n),(n,k)->(n,k)"
    )
    b = b if left_side else b.mT
    x = solve(a, b) if lower else jnp.flip(solve(jnp.flip(a, (-2, -1)), jnp.flip(b, -2)), -2)
    return x if left_side else x.mT


def _custom_linear_solve(*args: Array, const_lengths: Any, jaxprs: Any) -> list[Array]:
    start = const_lengths.matvec + const_lengths.vecmat
    return compat.evaluate(
        jaxprs.solve, *args[start : start + const_lengths.solve], *args[sum(const_lengths) :]
    )


REWRITES: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "custom_linear_solve": _custom_linear_solve,
    "lu": _lu,
    "lu_pivots_to_permutation": _permutation,
    "triangular_solve": _triangular_solve,
}
