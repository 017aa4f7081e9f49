"""Elementwise operations that Triton lacks, or whose corner cases it treats otherwise than XLA does."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.maths import exact, special


def _extremum(native: Callable[..., Array], a: Array, b: Array) -> Array:
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return native(a, b)
    return jnp.where((a != a) | (b != b), a + b, native(a, b))  # Triton's would drop the NaN


def _routine(f: Callable[..., Array], *args: Array) -> Array:
    """The maths routines read their operands' bits, which Triton cannot do for a literal."""
    return f(*(lax.mul(x, x.dtype.type(1)) for x in jnp.broadcast_arrays(*args)))


def _invert(x: Array) -> Array:
    """Triton cannot spell the uint64 with all bits set."""
    return lax.bitwise_not(x.astype(np.int64)).astype(x.dtype) if x.dtype == np.uint64 else lax.bitwise_not(x)


def _divisor(b: Array) -> Array:
    """Triton's compiler itself divides by a loop's first value, and dies if that is 0."""
    return jnp.where(b == 0, b.dtype.type(1), b)


def _divide(a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.floating):
        return lax.div(a, b)
    return jnp.where(b == 0, lax.sub(b, b.dtype.type(1)), lax.div(a, _divisor(b)))


def _remainder(a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.floating):
        return _routine(exact.rem_by_long_division, a, b)  # Triton's uses a rounded quotient
    return jnp.where(b == 0, a, lax.rem(a, _divisor(b)))


def _shift(native: Callable[..., Array], a: Array, by: Array) -> Array:
    last = by.dtype.type(8 * by.dtype.itemsize - 1)
    beyond = native(a, last) if native is lax.shift_right_arithmetic else a.dtype.type(0)
    return jnp.where((by < 0) | (by > last), beyond, native(a, by & last))


def _round(x: Array, to_even: bool) -> Array:
    whole = lax.floor(abs(x))
    rest = abs(x) - whole
    odd = lax.floor(whole * 0.5) != whole * 0.5
    rounded = jnp.where((rest > 0.5) | ((rest == 0.5) & odd) if to_even else rest >= 0.5, whole + 1, whole)
    return jnp.where(x == 0, x, jnp.where(x < 0, _negate(rounded), rounded))


def _negate(x: Array) -> Array:
    return x * -1 if x.dtype.kind == "f" else lax.neg(x)  # Triton's 0 - x would turn 0 into 0, not -0


def _words(x: Array) -> tuple[Array, Array | None]:
    """The low and any high 32 bits of x. Triton counts the bits of an int32 only."""
    unsigned = x.astype(f"u{x.dtype.itemsize}")
    return unsigned.astype(np.int32), (unsigned >> 32).astype(np.int32) if x.dtype.itemsize == 8 else None


def _population_count(x: Array) -> Array:
    low, high = _words(x)
    return (lax.population_count(low) + (0 if high is None else lax.population_count(high))).astype(x.dtype)


def _leading_zeros(x: Array) -> Array:
    low, high = _words(x)
    count = lax.clz(low) + (8 * x.dtype.itemsize - 32)
    return (count if high is None else jnp.where(high == 0, count, lax.clz(high))).astype(x.dtype)


def _exp_of_sum(x: Array, small: Array) -> Array:
    return lax.exp(x) + lax.exp(x) * lax.expm1(small)


def _lgamma(x: Array) -> Array:
    """Below 0 by Γ(x) Γ(-x) = -π / (x sin πx), whose error near lgamma's zeros is small only absolutely."""
    positive = special.positive_lgamma(abs(x), lambda y: (lax.log(y), jnp.zeros_like(y)))
    sine = abs(lax.sin(np.pi * (x - _round(x, to_even=False))))
    reflected = jnp.where(x == lax.floor(x), np.inf, (lax.log(np.pi / sine) - lax.log(abs(x))) - positive)
    return jnp.where(x < 0, reflected, positive)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "clz": _leading_zeros,
    "div": _divide,
    "erf": functools.partial(_routine, functools.partial(special.erf, exp=lax.exp)),
    "erfc": functools.partial(_routine, functools.partial(special.erfc, exp_of_sum=_exp_of_sum)),
    "lgamma": functools.partial(_routine, _lgamma),
    "max": functools.partial(_extremum, lax.max),
    "min": functools.partial(_extremum, lax.min),
    "neg": _negate,
    "not": _invert,
    "population_count": _population_count,
    "rem": _remainder,
    "round_away": functools.partial(_round, to_even=False),
    "round_even": functools.partial(_round, to_even=True),
    "rsqrt": lambda x: lax.div(x.dtype.type(1), lax.sqrt(x)),
    "shift_left": functools.partial(_shift, lax.shift_left),
    "shift_right_arithmetic": functools.partial(_shift, lax.shift_right_arithmetic),
    "shift_right_logical": functools.partial(_shift, lax.shift_right_logical),
}
