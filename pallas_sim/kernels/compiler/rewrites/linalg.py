"""Factorisations and solves, a row at a time. Results, those of failures included, are LAPACK's."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.compiler.rewrites.loops import loop

_UNROLLED_ROWS = 8


def _loop_for(*sizes: int) -> Callable[..., Any]:
    return functools.partial(loop, unroll=max(sizes) <= _UNROLLED_ROWS)


def _row(x: Array, k: Any) -> Array:
    return lax.dynamic_index_in_dim(x, k, keepdims=False, allow_negative_indices=False)


def _with_row(x: Array, k: Any, row: Any) -> Array:
    return lax.dynamic_update_index_in_dim(x, row, k, 0, allow_negative_indices=False)


@functools.partial(jnp.vectorize, signature="(n,n)->(n,n)")
def _cholesky(a: Array) -> Array:
    repeat, columns = _loop_for(len(a)), np.arange(len(a), dtype=np.int32)

    def eliminate(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        upper, definite = state
        row = _row(upper, j)
        root = lax.sqrt(_row(row, j))
        row = jnp.where(columns > j, row * (1 / root), jnp.where(columns == j, root, 0))
        upper = repeat(j + 1, len(a), lambda k, u: _with_row(u, k, _row(u, k) - _row(row, k) * row), upper)
        return _with_row(upper, j, row), definite & (root > 0)

    upper, definite = repeat(0, len(a), eliminate, (a.T, jnp.array(True)))
    return jnp.where(definite, upper.T, np.nan)


def _exchanged(x: Array, j: Any, other: Array, repeat: Callable[..., Any]) -> tuple[Array, Array]:
    """Takes row `other`, which is j or later, out of x and leaves row j there. Selects beat gathers here."""

    def visit(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, taken = state
        row = _row(x, k)
        return _with_row(x, k, jnp.where(other == k, taken, row)), jnp.where(other == k, row, taken)

    return repeat(j + 1, len(x), visit, (x, _row(x, j)))


def _permutation(pivots: Array, *, permutation_size: int) -> Array:
    def one(pivots: Array) -> Array:
        def exchange(j: Any, order: Array) -> Array:
            other = _row(pivots, j)
            return _with_row(_with_row(order, j, _row(order, other)), other, _row(order, j))

        start = jnp.arange(permutation_size, dtype=np.int32)
        return _loop_for(permutation_size)(0, len(pivots), exchange, start)

    return jnp.vectorize(one, signature="(k)->(n)")(pivots)


@functools.partial(jnp.vectorize, signature="(m,n)->(m,n),(k),(m)")
def _lu(a: Array) -> tuple[Array, Array, Array]:
    repeat, (rows, columns) = _loop_for(*a.shape), (np.arange(n, dtype=np.int32) for n in a.shape)

    def eliminate(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, pivots = state
        largest = lax.argmax(jnp.where(rows >= j, abs(_row(a.T, j)), -1), 0, np.int32)
        a, top = _exchanged(a, j, largest, repeat)
        pivot = jnp.where(_row(top, j) == 0, 1, _row(top, j))

        def subtract(k: Any, a: Array) -> Array:
            row = _row(a, k)
            factor = _row(row, j) / pivot
            return _with_row(
                a, k, jnp.where(columns > j, row - factor * top, jnp.where(columns == j, factor, row))
            )

        return repeat(j + 1, len(a), subtract, _with_row(a, j, top)), _with_row(pivots, j, largest)

    factors, pivots = repeat(0, min(a.shape), eliminate, (a, jnp.zeros(min(a.shape), np.int32)))
    return factors, pivots, _permutation(pivots, permutation_size=len(a))


def _substitute(a: Array, b: Array, *, unit_diagonal: bool) -> Array:
    """Solves a x = b for a lower triangular a."""
    repeat = _loop_for(*b.shape)

    def solve_row(i: Any, x: Array) -> Array:
        weights = _row(a, i)
        row = repeat(0, i, lambda k, rest: rest - _row(weights, k) * _row(x, k), _row(x, i))
        return _with_row(x, i, row if unit_diagonal else row / _row(weights, i))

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
