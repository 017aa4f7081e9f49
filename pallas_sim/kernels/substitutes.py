"""Elementwise operations that Triton lacks, or whose corner cases it treats otherwise than XLA does."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def _extremum(native: Callable[..., Array], a: Array, b: Array) -> Array:
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return native(a, b)
    return jnp.where((a != a) | (b != b), a + b, native(a, b))  # Triton's would drop the NaN


def _divide(a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.floating):
        return lax.div(a, b)
    return jnp.where(b == 0, ~a.dtype.type(0), lax.div(a, b))


def _remainder(a: Array, b: Array) -> Array:
    return lax.rem(a, b) if jnp.issubdtype(a.dtype, jnp.floating) else jnp.where(b == 0, a, lax.rem(a, b))


def _shift(native: Callable[..., Array], a: Array, by: Array) -> Array:
    last = by.dtype.type(8 * by.dtype.itemsize - 1)
    beyond = native(a, last) if native is lax.shift_right_arithmetic else a.dtype.type(0)
    return jnp.where((by < 0) | (by > last), beyond, native(a, by & last))


def _round(x: Array, to_even: bool) -> Array:
    whole = lax.floor(abs(x))
    rest = abs(x) - whole
    odd = lax.floor(whole * 0.5) != whole * 0.5
    rounded = jnp.where((rest > 0.5) | ((rest == 0.5) & odd) if to_even else rest >= 0.5, whole + 1, whole)
    return jnp.where(x < 0, -rounded, rounded)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "div": _divide,
    "max": functools.partial(_extremum, lax.max),
    "min": functools.partial(_extremum, lax.min),
    "rem": _remainder,
    "round_away": functools.partial(_round, to_even=False),
    "round_even": functools.partial(_round, to_even=True),
    "shift_left": functools.partial(_shift, lax.shift_left),
    "shift_right_arithmetic": functools.partial(_shift, lax.shift_right_arithmetic),
    "shift_right_logical": functools.partial(_shift, lax.shift_right_logical),
}
