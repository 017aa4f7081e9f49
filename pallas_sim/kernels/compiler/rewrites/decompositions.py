"""svd and eigh by Jacobi's rotations, and qr by Householder's reflections, for small real matrices.

Each works on rows, which are the columns of its textbook form. An item stops rotating when its own matrix has
converged, so its result does not depend on the others in its block.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.compiler.rewrites.loops import loop, row_at, with_row_at

T = TypeVar("T")
_UNROLLED_ROWS = 4
_MOST_SWEEPS = 40  # a 3 x 3 matrix takes up to five, and each doubling of the size about one more


def powers_of_two(size: Array) -> tuple[Array, Array]:
    """One that brings `size` near 1, so that its square is in range, and its inverse. Neither rounds."""
    info, integer = np.finfo(size.dtype), np.dtype(f"i{size.dtype.itemsize}")
    bias = info.maxexp - 1
    exponent = jnp.clip(lax.bitcast_convert_type(size, integer) >> info.nmant, 1, 2 * bias - 1)
    down, up = (
        lax.bitcast_convert_type(x << info.nmant, size.dtype) for x in (2 * bias - exponent, exponent)
    )
    return down, up


def _normalised(a: Array) -> tuple[Array, Array]:
    """`a` with entries of about 1, and the factor that undoes that. One bad entry makes all of them NaN."""
    largest = abs(a).max()
    down, up = powers_of_two(largest)
    return a * jnp.where(jnp.isfinite(largest), down, np.nan), up


def _over_pairs(n: int, body: Callable[[Any, Any, T], T], state: T) -> T:
    repeat = functools.partial(loop, unroll=n <= _UNROLLED_ROWS)
    return repeat(0, n - 1, lambda p, state: repeat(p + 1, n, functools.partial(body, p), state), state)


def _is_coupled(pp: Array, qq: Array, pq: Array, roundings: float) -> Array:
    """Whether [[pp, pq], [pq, qq]] is further from diagonal than rounding explains."""
    eps = float(np.finfo(pq.dtype).eps)
    return pq * pq > (roundings * eps) ** 2 * abs(pp * qq) + eps**5


def _rotation(pp: Array, qq: Array, pq: Array, roundings: float) -> tuple[Array, Array]:
    """The cosine and the sine of the least turn that makes [[pp, pq], [pq, qq]] diagonal."""
    half = 0.5 * (qq - pp)
    along = abs(half) + lax.sqrt(half * half + pq * pq)
    per_length = lax.rsqrt(along * along + pq * pq)
    turns = _is_coupled(pp, qq, pq, roundings)
    sine = jnp.where(half < 0, -pq, pq) * per_length
    return jnp.where(turns, along * per_length, 1), jnp.where(turns, sine, 0)


def _turned(x: Array, p: Any, q: Any, cosine: Array, sine: Array) -> Array:
    first, second = row_at(x, p), row_at(x, q)
    return with_row_at(with_row_at(x, p, cosine * first - sine * second), q, sine * first + cosine * second)


def _jacobi(
    a: Array,
    block: Callable[[Array, Any, Any], tuple[Array, Array, Array]],
    rotate: Callable[[Array, Any, Any, Array, Array], Array],
    roundings: float,
) -> tuple[Array, Array]:
    """Rotates each pair of rows until its `block` is diagonal. Returns `a` and the product of the turns."""
    n = len(a)

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        def look(p: Any, q: Any, found: Array) -> Array:
            return found | _is_coupled(*block(state[0], p, q), roundings)

        return _over_pairs(n, look, jnp.array(False)) & (state[2] < _MOST_SWEEPS)

    def turn(p: Any, q: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, vectors = state
        angle = _rotation(*block(a, p, q), roundings)
        return rotate(a, p, q, *angle), _turned(vectors, p, q, *angle)

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return *_over_pairs(n, turn, state[:2]), state[2] + 1

    start = jnp.eye(n, dtype=a.dtype) + 0 * a[0, 0]  # which passes on a NaN
    return lax.while_loop(unfinished, sweep, (a, start, jnp.int32(0)))[:2]


def _sorted_by(keys: Array, *tables: Array) -> list[Array]:
    """The keys in ascending order, and the rows of each table in the same."""

    def exchange(p: Any, q: Any, arrays: list[Array]) -> list[Array]:
        swaps = row_at(arrays[0], q) < row_at(arrays[0], p)
        pairs = [(row_at(x, p), row_at(x, q)) for x in arrays]
        return [
            with_row_at(
                with_row_at(x, p, jnp.where(swaps, second, first)), q, jnp.where(swaps, first, second)
            )
            for x, (first, second) in zip(arrays, pairs)
        ]

    return _over_pairs(len(keys), exchange, [keys, *tables])


def _entries(a: Array, p: Any, q: Any) -> tuple[Array, Array, Array]:
    return row_at(row_at(a, p), p), row_at(row_at(a, q), q), row_at(row_at(a, p), q)


def _turned_both_ways(a: Array, p: Any, q: Any, cosine: Array, sine: Array) -> Array:
    """Of a symmetric matrix. The 2 x 2 block is set by its closed form, which rounds less."""
    (pp, qq, pq), turned = _entries(a, p, q), _turned(a, p, q, cosine, sine)
    shift, zero = sine / cosine * pq, jnp.zeros_like(pq)
    for k, other, diagonal in ((p, q, pp - shift), (q, p, qq + shift)):
        line = with_row_at(with_row_at(row_at(turned, k), k, diagonal), other, zero)
        a = lax.dynamic_update_index_in_dim(with_row_at(a, k, line), line, k, 1, allow_negative_indices=False)
    return a


def _eigh(a: Array, *, lower: bool) -> tuple[Array, Array]:
    given = np.tri(len(a), dtype=bool) if lower else np.tri(len(a), dtype=bool).T
    a, scale = _normalised(jnp.where(given, a, a.T))
    a, vectors = _jacobi(a, _entries, _turned_both_ways, roundings=0.25)
    values, vectors = _sorted_by(jnp.where(np.eye(len(a), dtype=bool), a, 0).sum(1), vectors)
    return vectors.T, values * scale


def _products(rows: Array, p: Any, q: Any) -> tuple[Array, Array, Array]:
    first, second = row_at(rows, p), row_at(rows, q)
    return first @ first, second @ second, first @ second


def _svd(a: Array, *, full_matrices: bool) -> tuple[Array, Array, Array]:
    """Rotates the columns until they are orthogonal. A qr of them then gives a whole U at any rank."""
    if a.shape[0] < a.shape[1]:
        values, u, vt = _svd(a.T, full_matrices=full_matrices)
        return values, vt.T, u.T
    columns, scale = _normalised(a.T)
    columns, vt = _jacobi(columns, _products, _turned, roundings=len(a) ** 0.5)
    squares, columns, vt = _sorted_by(-(columns * columns).sum(1), columns, vt)
    u, r = _qr(columns.T, full_matrices=full_matrices)
    diagonal = jnp.where(np.eye(len(r), len(vt), dtype=bool), r, 0).sum(0)
    return lax.sqrt(abs(squares)) * scale, u, jnp.where(diagonal[:, None] < 0, -vt, vt)


def _reflection(column: Array, j: Any) -> tuple[Array, Array]:
    """v and tau of the reflection I - tau v v^T that clears a column below row j. The signs are LAPACK's."""
    places = np.arange(len(column), dtype=np.int32)
    column, _ = _normalised(jnp.where(places >= j, column, 0))
    top, below = row_at(column, j), jnp.where(places > j, column, 0)
    rest = below @ below
    length = jnp.copysign(lax.sqrt(top * top + rest), top)
    is_clear = rest == 0
    v = jnp.where(places == j, 1, below * (1 / jnp.where(is_clear, 1, top + length)))
    return v, jnp.where(is_clear, 0, (top + length) / length)


def _qr(a: Array, *, full_matrices: bool) -> tuple[Array, Array]:
    (m, n), steps = a.shape, min(a.shape)
    width = m if full_matrices else steps
    repeat = functools.partial(loop, unroll=max(n, width) <= _UNROLLED_ROWS)

    def reflected(rows: Array, first: Any, v: Array, tau: Array) -> Array:
        def reflect(k: Any, rows: Array) -> Array:
            return with_row_at(rows, k, row_at(rows, k) - tau * (row_at(rows, k) @ v) * v)

        return repeat(first, len(rows), reflect, rows)

    def clear(j: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        columns, vs, taus = state
        v, tau = _reflection(row_at(columns, j), j)
        return reflected(columns, j, v, tau), with_row_at(vs, j, v), with_row_at(taus, j, tau)

    def gather(back: Any, q: Array) -> Array:
        j = count - 1 - back
        return reflected(q, j, row_at(vs, j), row_at(taus, j))

    count = min(m - 1, n)  # the last row has nothing below it
    blank = jnp.zeros((steps, m), a.dtype)
    columns, vs, taus = repeat(0, count, clear, (a.T, blank, blank[:, 0]))
    q = repeat(0, count, gather, jnp.eye(width, m, dtype=a.dtype))
    return q.T, jnp.where(np.tri(n, width, dtype=bool), columns[:, :width], 0).T


def _for_each_matrix(name: str, f: Callable[..., Any], a: Array, option: str | None) -> Any:
    """`option` names one that was asked for but is not supported."""
    if option or a.dtype not in (np.float32, np.float64) or not a.size:
        raise Unsupported(
            f"the primitive '{name}' " + (f"with {option}" if option else f"on {a.dtype}{list(a.shape)}")
        )
    if a.ndim == 2:
        return f(a)
    return lax.map(lambda a: _for_each_matrix(name, f, a, None), a)


def _subset(a: Array, subset_by_index: Any) -> str | None:
    return None if subset_by_index in (None, (0, min(a.shape[-2:]))) else "subset_by_index"


def _eigh_rewrite(a: Array, *, lower: bool, subset_by_index: Any, **_: Any) -> Any:
    return _for_each_matrix("eigh", functools.partial(_eigh, lower=lower), a, _subset(a, subset_by_index))


def _svd_rewrite(a: Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, **_: Any) -> Any:
    svd = functools.partial(_svd, full_matrices=full_matrices and compute_uv)
    return _for_each_matrix("svd", svd, a, _subset(a, subset_by_index))[: 3 if compute_uv else 1]


def _qr_rewrite(a: Array, *, full_matrices: bool, pivoting: bool, **_: Any) -> Any:
    qr = functools.partial(_qr, full_matrices=full_matrices)
    return _for_each_matrix("qr", qr, a, "pivoting" if pivoting else None)


REWRITES: dict[str, Callable[..., Any]] = {"eigh": _eigh_rewrite, "qr": _qr_rewrite, "svd": _svd_rewrite}
