"""Rewrites that rearrange, accumulate or sort an array."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.compiler.long_sums import BLOCK, SHORT

_UNROLLED_SCAN = 16


def _stack(*xs: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(x, (axis,)) for x in xs], axis)


def _split(x: Array, *, sizes: tuple[int, ...], axis: int) -> list[Array]:
    edges = [0, *itertools.accumulate(map(int, sizes))]
    return [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in itertools.pairwise(edges)]


def _tile(x: Array, *, reps: tuple[int, ...]) -> Array:
    paired = [size for pair in zip(reps, x.shape) for size in pair]
    return lax.broadcast_in_dim(x, paired, range(1, 2 * x.ndim, 2)).reshape(np.multiply(reps, x.shape))


def _prefixes(combine: Callable[..., Array], rows: Array) -> Array:
    if len(rows) > SHORT and rows.dtype.kind == "f" and combine in (lax.add, jnp.logaddexp):
        return _prefixes_in_blocks(combine, rows)
    unroll = rows.size <= _UNROLLED_SCAN
    _, rest = lax.scan(lambda a, b: (combine(a, b),) * 2, rows[0], rows[1:], unroll=unroll)
    return jnp.concatenate([rows[:1], rest])


def _prefixes_in_blocks(combine: Callable[..., Array], rows: Array) -> Array:
    """The running sums within each block, on top of those of the whole blocks before it."""
    nothing = jnp.full((BLOCK, *rows.shape[1:]), 0 if combine is lax.add else -np.inf, rows.dtype)
    blocks = jnp.concatenate([rows, nothing[: -len(rows) % BLOCK]]).reshape(-1, *nothing.shape)
    within = lax.map(functools.partial(_prefixes, combine), blocks)
    before = _prefixes(combine, jnp.concatenate([nothing[:1], within[:-1, -1]]))
    return combine(before[:, None], within).reshape(-1, *rows.shape[1:])[: len(rows)]


def _cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    if x.shape[axis] < 2 or not x.size:
        return x
    rows = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0)
    result = jnp.moveaxis(_prefixes(combine, rows), 0, axis)
    return jnp.flip(result, axis) if reverse else result


def _sort(*xs: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Stable, by counting the elements that come before each: quadratic, but with no branch per lane."""
    rows = [jnp.moveaxis(x, dimension, -1) for x in xs]
    position = jnp.arange(rows[0].shape[-1], dtype=jnp.int32)
    before = position[None, :] < position[:, None]
    for key in reversed(rows[:num_keys]):
        other, own = key[..., None, :], key[..., :, None]
        less = (other < own) | ((own != own) & (other == other))  # NaN sorts last
        before = less | (before & ((other == own) | ((other != other) & (own != own))))
    rank = before.sum(-1, dtype=jnp.int32)
    placed = [jnp.put_along_axis(row, rank, row, -1, inplace=False) for row in rows]
    return [jnp.moveaxis(row, -1, dimension) for row in placed]


def _top_k(x: Array, *, k: int, axis: int, **_: Any) -> list[Array]:
    backwards = -lax.broadcasted_iota(jnp.int32, x.shape, axis)
    values, order = _sort(x, backwards, dimension=axis, num_keys=2)
    return [lax.slice_in_dim(jnp.flip(y, axis), 0, k, axis=axis) for y in (values, -order)]


REWRITES: dict[str, Callable[..., Any]] = {
    "broadcast_to": lambda x, *, shape: jnp.broadcast_to(x, shape),
    "cumlogsumexp": functools.partial(_cumulative, jnp.logaddexp),
    "cummax": functools.partial(_cumulative, lax.max),
    "cummin": functools.partial(_cumulative, lax.min),
    "cumprod": functools.partial(_cumulative, lax.mul),
    "cumsum": functools.partial(_cumulative, lax.add),
    "sort": _sort,
    "split": _split,
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "unstack": lambda x, *, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
}
