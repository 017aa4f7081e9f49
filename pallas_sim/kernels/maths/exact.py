"""The two routines whose results have no rounding error."""

import math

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


def _rank(x: Array) -> Array:
    """An integer in the order of the floats. Comparing floats would take denormals for zero."""
    size = fl.bits(x) & ~fl.bits_of(-0.0, x)
    return fl.choose(fl.bits(x) < 0, -size, size)


def nextafter(x: Array, y: Array) -> Array:
    here, there = _rank(x), _rank(y)
    step = fl.choose((here < there) == (here > 0), fl.bits(x) + 1, fl.bits(x) - 1)
    step = fl.choose(here == 0, (fl.bits(y) & fl.bits_of(-0.0, x)) | 1, step)
    return fl.choose((x != x) | (y != y), math.nan, fl.choose(here == there, y, fl.from_bits(step)))
