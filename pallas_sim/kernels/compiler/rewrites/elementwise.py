"""Rewrites of primitives that act on each element alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.products import zero_wins
from pallas_sim.kernels.compiler.rewrites.loops import each_element
from pallas_sim.kernels.maths.fits import bernoulli

_DIGAMMA_TERMS = {4: (4, 4), 8: (10, 7)}  # by itemsize: of the recurrence, and of the asymptotic series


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


def _totally_ordered(compare: Callable[..., Array], a: Array, b: Array) -> Array:
    """Compares floats by their bits, so that -NaN < -inf < -0 < 0 < inf < NaN."""
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return compare(a, b)
    integer = np.dtype(f"i{a.dtype.itemsize}")
    bits = (lax.bitcast_convert_type(x, integer) for x in (a, b))
    return compare(*(jnp.where(k < 0, k ^ np.iinfo(integer).max, k) for k in bits))


def _polynomial(x: Array, *coefficients: Array, **_: Any) -> Array:
    shape = jnp.broadcast_shapes(x.shape, *(c.shape for c in coefficients))
    return jnp.broadcast_to(functools.reduce(lambda total, c: total * x + c, coefficients[::-1]), shape)


def _log2(x: Array, **_: Any) -> Array:
    rough = lax.log(x) * (1 / math.log(2))
    return jnp.where(lax.exp2(jnp.round(rough)) == x, jnp.round(rough), rough)


def _sinpi(x: Array) -> Array:
    whole = jnp.round(x)
    return lax.sin(np.pi * jnp.where(jnp.round(whole / 2) * 2 == whole, x - whole, whole - x))


def _cospi(x: Array) -> Array:
    return lax.sin(np.pi * (0.5 - abs(x - 2 * jnp.round(x / 2))))


def _digamma(x: Array) -> Array:
    """By ψ(x) = ψ(x + 1) - 1 / x up to the asymptotic series, and by ψ(x) = ψ(1 - x) - π cot πx below 0."""
    steps, terms = _DIGAMMA_TERMS[x.dtype.itemsize]
    start = jnp.where(x < 0, 1 - x, x)
    far = start + steps
    series = [0.0, *(float(bernoulli(2 * k) / (2 * k)) for k in range(1, terms + 1))]
    tail = functools.reduce(lambda total, c: total / (far * far) + c, series[::-1], jnp.zeros_like(x))
    value = lax.log(far) - sum((1 / (start + k) for k in reversed(range(steps))), tail + 0.5 / far)
    turn = x - jnp.round(x)
    reflected = jnp.where(turn == 0, np.nan, value - np.pi / lax.tan(np.pi * turn))
    return jnp.where(x < 0, reflected, value)


REWRITES: dict[str, Callable[..., Any]] = {
    "absorbing_mul": zero_wins,
    "add_any": lambda x, y: x | y if x.dtype == bool else x + y,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "cospi": _cospi,
    "digamma": functools.partial(each_element, _digamma),
    "erf_inv": functools.partial(each_element, compat.erf_inv),
    "fmuladd": lambda a, b, c: a * b + c,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < np.inf,
    "log2": _log2,
    "logistic": lambda x, **_: 1 / (1 + lax.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": _polynomial,
    "sign": _sign,
    "sinpi": _sinpi,
    "square": lambda x: x * x,
    "tanpi": lambda x: _sinpi(x) / _cospi(x),
    **{f"{name}_to": functools.partial(_totally_ordered, getattr(lax, name)) for name in ("eq", "le", "lt")},
}
