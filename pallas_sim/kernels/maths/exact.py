"""The routines whose results have no rounding error."""

import math

import numpy as np
from jax import Array, lax

from pallas_sim.kernels.maths import floats as fl


def rem(x: Array, y: Array) -> Array:
    """The rounded quotient's whole part is right or one too large, and either leaves an exact remainder."""
    a, b = abs(x), abs(y)
    quotient = lax.floor(a / b)
    left = fl.fma(-quotient, b, a)
    left = fl.flipped(fl.choose(a < b, a, fl.choose(left < 0, left + b, left)), fl.bits(x))
    margin = fl.epsilon(x) ** 2  # nearer to the ends of the range, parts of the product are lost
    hard = (quotient >= 1 / fl.epsilon(x)) | (b < fl.tiny(x) / margin) | (a > 1 / fl.tiny(x))
    return fl.rarely(hard & (b > 0) & (a < math.inf), lambda: lax.rem(x, y), left)


def _unpacked(a: Array) -> tuple[Array, Array]:
    """The exponent's field and the significand, as integers."""
    field = lax.max(fl.bits(a) >> (fl.digits(a) - 1), fl.like(fl.bits(a), 1))
    return field, fl.bits(a) - ((field - 1) << (fl.digits(a) - 1))


def rem_by_long_division(x: Array, y: Array) -> Array:
    """`rem` with no C library, for Triton. Each step takes as many bits as an integer has to spare."""
    a, b = abs(x), abs(y)
    defined = (a < math.inf) & (b > 0)
    (high, dividend), (low, divisor) = _unpacked(a), _unpacked(fl.choose(defined, b, a))
    divisor = lax.max(divisor, fl.like(divisor, 1))

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, gap = state
        shift = lax.min(gap, fl.like(gap, 8 * x.dtype.itemsize - 1 - fl.digits(x)))
        return lax.rem(left << shift.astype(left.dtype), divisor), gap - shift

    start = step((dividend, fl.choose(a < b, 0, high - low).astype(np.int32)))
    left, _ = lax.while_loop(lambda state: (state[1].max() if x.shape else state[1]) > 0, step, start)
    size = left.astype(x.dtype) * fl.epsilon(x) * fl.from_bits(low << (fl.digits(x) - 1))
    return fl.choose(defined, fl.flipped(fl.choose(a < b, a, size), fl.bits(x)), math.nan)


def _rank(x: Array) -> Array:
    """An integer in the order of the floats. Comparing floats would take denormals for zero."""
    size = fl.bits(x) & ~fl.bits_of(-0.0, x)
    return fl.choose(fl.bits(x) < 0, -size, size)


def nextafter(x: Array, y: Array) -> Array:
    here, there = _rank(x), _rank(y)
    step = fl.choose((here < there) == (here > 0), fl.bits(x) + 1, fl.bits(x) - 1)
    step = fl.choose(here == 0, (fl.bits(y) & fl.bits_of(-0.0, x)) | 1, step)
    return fl.choose((x != x) | (y != y), math.nan, fl.choose(here == there, y, fl.from_bits(step)))
