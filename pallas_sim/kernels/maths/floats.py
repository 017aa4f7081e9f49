"""What the routines are made of: the bits of a float, exact products and sums, and polynomials."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from pallas_sim.kernels.maths import fits

_LONG_POLYNOMIAL = 8  # terms: more are evaluated as two chains, which overlap

_fma_p = Primitive("fma")
_fma_p.def_abstract_eval(lambda a, b, c: a)
_fused = contextvars.ContextVar("fused", default=False)


@contextlib.contextmanager
def fusing(available: bool) -> Iterator[None]:
    """Routines traced inside use the primitive `fma` if the processor has that instruction."""
    token = _fused.set(available)
    try:
        yield
    finally:
        _fused.reset(token)


def digits(x: Array) -> int:
    """The significant bits of x's type."""
    return np.finfo(x.dtype).nmant + 1


def epsilon(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def tiny(x: Array) -> float:
    """The least normal number. XLA treats anything smaller as zero."""
    return float(np.finfo(x.dtype).tiny)


def max_exponent(x: Array) -> int:
    return np.finfo(x.dtype).maxexp - 1


def like(x: Array, value: Any) -> Array:
    return value if isinstance(value, Array) else lax.full(x.shape, x.dtype.type(value), x.dtype)


def choose(condition: Array, yes: Any, no: Any) -> Array:
    """One of the two may be a Python number."""
    model = yes if isinstance(yes, Array) else no
    return lax.select(condition, like(model, yes), like(model, no))


def at_most(x: Array, limit: float) -> Array:
    return choose(x > limit, limit, x)  # NaN stays


def clamped(x: Array, low: float, high: float) -> Array:
    return at_most(choose(x < low, low, x), high)


def bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def from_bits(k: Array) -> Array:
    return lax.bitcast_convert_type(k, np.dtype(f"f{k.dtype.itemsize}"))


def bits_of(number: float, x: Array) -> int:
    return int(np.array(number, x.dtype).view(f"i{x.dtype.itemsize}"))


def flipped(x: Array, sign: Array) -> Array:
    """x, negated where the integer `sign` is negative."""
    return from_bits(bits(x) ^ (sign & bits_of(-0.0, x)))


def mad(a: Array, b: Any, c: Any) -> Array:
    """a b + c, with the product rounded or not."""
    return _fma_p.bind(a, like(a, b), like(a, c)) if _fused.get() else a * b + c


def fma(a: Array, b: Any, c: Array) -> Array:
    """a b + c, with the product not rounded: for sums that cancel."""
    if _fused.get():
        return mad(a, b, c)
    (a1, a2), (b1, b2), product = halves(a), halves(like(a, b)), a * b
    return (c + product) + ((((a1 * b1 - product) + a1 * b2) + a2 * b1) + a2 * b2)  # Dekker


def halves(x: Array) -> tuple[Array, Array]:
    """Two numbers that add up to x, each so short that products of them are exact."""
    unit = 1 << (digits(x) + 1) // 2
    high = from_bits((bits(x) + unit // 2) & -unit)
    return high, x - high


def exact_product(a: Array, b: Any) -> tuple[Array, Array]:
    product = a * b
    return product, fma(a, b, -product)


def exact_sum(large: Array, small: Array) -> tuple[Array, Array]:
    total = large + small
    return total, (large - total) + small


def _shifter(x: Array) -> float:
    """Adding this rounds to a whole number, which then stands in the sum's lowest bits."""
    return 1.5 * 2.0 ** (digits(x) - 1)


def nearest(x: Array, factor: float) -> tuple[Array, Array]:
    """The whole number nearest to x times `factor`, as a float and as an integer."""
    shifted = mad(x, factor, _shifter(x))
    return shifted - _shifter(x), bits(shifted) - bits_of(_shifter(x), x)


def as_float(k: Array) -> Array:
    """A small integer. Before AVX-512 no vector instruction converts a 64-bit one."""
    model = from_bits(k)
    return from_bits(k + bits_of(_shifter(model), model)) - _shifter(model)


def power_of_two(k: Array) -> Array:
    model = from_bits(k)
    return from_bits((k + max_exponent(model)) << (digits(model) - 1))


def scaled(x: Array, k: Array) -> Array:
    """x 2^k, in two steps so that it can overflow and underflow."""
    half = k >> 1
    return x * power_of_two(half) * power_of_two(k - half)


def approximate(f: fits.Exact, x: Array, low: float, high: float, tolerance: float) -> Array:
    """f(x) for x from `low` to `high`, by a polynomial whose own error is below `tolerance` epsilons."""
    coefficients = fits.fit(f, low, high, tolerance * epsilon(x))
    if len(coefficients) <= _LONG_POLYNOMIAL:
        return _horner(coefficients, x)
    square = x * x
    rest = mad(_horner(coefficients[3::2], square), x, _horner(coefficients[2::2], square))
    return _horner([*coefficients[:2], rest], x)


def _horner(coefficients: Sequence[Any], x: Array) -> Array:
    total = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = mad(total, x, coefficient)
    return total


def rarely(hard: Array, slow: Callable[[], Array], usual: Array) -> Array:
    """`slow()` in the hard lanes alone, and at no cost where there are none."""
    return lax.cond(lax.reduce_or(hard, (0,)), lambda: lax.select(hard, slow(), usual), lambda: usual)
