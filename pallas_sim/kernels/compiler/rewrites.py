"""Primitives defined by simpler ones, in plain JAX. Each takes the primitive's operands and parameters."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.products import zero_wins

_UNROLLED_SCAN = 16


def _integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y <= 1:
        return x if y else jnp.ones_like(x)
    root = _integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _sign(x: Array) -> Array:
    one = jnp.ones_like(x)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))


def _stack(*xs: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(x, (axis,)) for x in xs], axis)


def _split(x: Array, *, sizes: tuple[int, ...], axis: int) -> list[Array]:
    edges = [0, *itertools.accumulate(map(int, sizes))]
    return [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in itertools.pairwise(edges)]


def _tile(x: Array, *, reps: tuple[int, ...]) -> Array:
    paired = [size for pair in zip(reps, x.shape) for size in pair]
    return lax.broadcast_in_dim(x, paired, range(1, 2 * x.ndim, 2)).reshape(np.multiply(reps, x.shape))


def _cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    if x.shape[axis] < 2:
        return x
    rows = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0)
    _, rest = lax.scan(lambda a, b: (combine(a, b),) * 2, rows[0], rows[1:], unroll=x.size <= _UNROLLED_SCAN)
    result = jnp.moveaxis(jnp.concatenate([rows[:1], rest]), 0, axis)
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


def _totally_ordered(compare: Callable[..., Array], a: Array, b: Array) -> Array:
    """Compares floats by their bits, so that -NaN < -inf < -0 < 0 < inf < NaN."""
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return compare(a, b)
    integer = np.dtype(f"i{a.dtype.itemsize}")
    bits = (lax.bitcast_convert_type(x, integer) for x in (a, b))
    return compare(*(jnp.where(k < 0, k ^ np.iinfo(integer).max, k) for k in bits))


REWRITES: dict[str, Callable[..., Any]] = {
    "absorbing_mul": zero_wins,
    "add_any": lambda x, y: x | y if x.dtype == bool else x + y,
    "broadcast_to": lambda x, *, shape: jnp.broadcast_to(x, shape),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "cumlogsumexp": functools.partial(_cumulative, jnp.logaddexp),
    "cummax": functools.partial(_cumulative, lax.max),
    "cummin": functools.partial(_cumulative, lax.min),
    "cumprod": functools.partial(_cumulative, lax.mul),
    "cumsum": functools.partial(_cumulative, lax.add),
    **{f"{name}_to": functools.partial(_totally_ordered, getattr(lax, name)) for name in ("eq", "le", "lt")},
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < np.inf,
    "logistic": lambda x, **_: 1 / (1 + lax.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "sign": _sign,
    "sort": _sort,
    "split": _split,
    "square": lambda x: x * x,
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "unstack": lambda x, *, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
}
